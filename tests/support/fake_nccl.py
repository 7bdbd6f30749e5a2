"""A backend that keeps NCCL's rules, for the device of `fake_cuda`. It runs over gloo.

It refuses tensors that are on the host, strided, or of a type that NCCL lacks. Operations end in
the order of their launch, tags are ignored, and values arrive only when an operation is waited for.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ProcessGroupGloo

from support.fake_cuda import DeviceFault, in_flight, on_host, span_of, touch

NAME = "fakeccl"
_DTYPES = (
    *(torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
)
_batches = []
"""During `batch_isend_irecv`, one list of the operations that are to start together."""


def install():
    """Register the backend under `NAME`."""
    unbatched = dist.batch_isend_irecv

    def batched(operations):
        _batches.append([])
        try:
            return unbatched(operations)
        finally:
            if works := _batches.pop():
                works[0].group.launch(works)

    dist.batch_isend_irecv = batched
    dist.Backend.register_backend(NAME, _Group, devices=["cuda"])


def _check(tensor):
    if not tensor.is_cuda:
        raise DeviceFault("No backend type associated with device type cpu")
    if tensor.device.index != torch.cuda.current_device():
        raise DeviceFault(f"a message is on {tensor.device}, which is not this rank's device")
    if not tensor.is_contiguous():
        raise DeviceFault("Tensors must be contiguous")
    if tensor.dtype not in _DTYPES:
        raise DeviceFault(f"{tensor.dtype} is not supported for NCCL process group")


def _bytes(tensors):
    return [tensor.reshape(-1).view(torch.uint8) for tensor in tensors]


class _Work(dist.Work):
    """One operation. `start` takes copies of its inputs and outputs, and returns gloo's work."""

    def __init__(self, group, reads, writes, start):
        super().__init__()
        for tensor in (*reads, *writes):
            _check(tensor)
            touch(tensor, any(tensor is each for each in writes), "a message")
        self.group, self.tensors, self.writes, self.start = group, reads, writes, start
        with torch._C._DisableTorchDispatch():
            self.inputs = [on_host(tensor).clone() for tensor in reads]
            self.outputs = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in writes]
        spans = [(*span_of(t), False) for t in reads] + [(*span_of(t), True) for t in writes]
        in_flight[id(self)] = spans
        group.pending.append(self)  # NCCL keeps the tensors alive too.
        if _batches:
            _batches[-1].append(self)
        else:
            group.launch([self])

    def wait(self, timeout=None):
        if in_flight.pop(id(self), None) is not None:
            self.future.result()
            with torch._C._DisableTorchDispatch():
                for tensor, values in zip(self.writes, self.outputs):
                    on_host(tensor).copy_(values)
            self.group.pending.remove(self)
            self.tensors = self.writes = self.inputs = self.outputs = self.start = None
        return True


class _Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo, self.queue = ProcessGroupGloo(store, rank, size, timeout), ThreadPoolExecutor(1)
        self.pending, self.begun = [], False

    @property
    def _device_types(self):
        return [torch.device("cuda")]

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    def getBackendName(self):
        return NAME

    def launch(self, works):
        def run():
            for request in [work.start(work.inputs, work.outputs) for work in works]:
                request.wait()

        future = self.queue.submit(run)
        for work in works:
            work.future = future

    def allreduce(self, tensors, opts=None):
        def start(inputs, outputs):
            return self.gloo.allreduce(
                [outputs[0].copy_(inputs[0])], opts or dist.AllreduceOptions()
            )

        return self._collective(tensors, tensors, start)

    def broadcast(self, tensors, opts):
        def start(inputs, outputs):
            return self.gloo.broadcast(_bytes(inputs or outputs), opts)

        reads, writes = (tensors, []) if opts.rootRank == self.rank() else ([], tensors)
        return self._collective(reads, writes, start)

    def allgather(self, all_outputs, tensors, opts=None):
        def start(inputs, outputs):
            return self.gloo.allgather([_bytes(outputs)], _bytes(inputs))

        return self._collective(tensors, all_outputs[0], start)

    def gather(self, all_outputs, tensors, opts):
        def start(inputs, outputs):
            return self.gloo.gather([_bytes(outputs)] if outputs else [], _bytes(inputs), opts)

        return self._collective(tensors, all_outputs[0] if all_outputs else [], start)

    def scatter(self, tensors, all_inputs, opts):
        def start(inputs, outputs):
            return self.gloo.scatter(_bytes(outputs), [_bytes(inputs)] if inputs else [], opts)

        return self._collective(all_inputs[0] if all_inputs else [], tensors, start)

    def barrier(self, opts=None):
        return self._collective([], [], lambda inputs, outputs: self.gloo.barrier())

    def send(self, tensors, peer, tag):
        return self._direct(tensors, [], lambda inputs, _: self.gloo.send(_bytes(inputs), peer, 0))

    def recv(self, tensors, peer, tag):
        return self._direct([], tensors, lambda _, outs: self.gloo.recv(_bytes(outs), peer, 0))

    def _collective(self, reads, writes, start):
        self.begun = True
        return _Work(self, reads, writes, start)

    def _direct(self, reads, writes, start):
        if _batches and not self.begun:
            raise DeviceFault("a group's first operation must have every rank")
        return _Work(self, reads, writes, start)
