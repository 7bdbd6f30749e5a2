"""Weight sync from a transformers model under FSDP2, over gloo on the CPU (Linux).

The stream to all ranks runs beside `full_tensor()` of each parameter. Deltas run beside the stream,
to all ranks and to rank 0, after 1% of the values have changed. The contenders take turns.
Exit status: 0 all is well, 1 a target was missed.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3] / "tests"))

import torch
import torch.distributed as dist
import transformers
from models import qwen2

from support import fsdp
from support.ranks import run_ranks
from unshard.registry import WeightDeltas, iter_hf_weights

# The full one has Qwen2.5-0.5B's layers and a smaller vocabulary: 0.77 GB in bf16.
CONFIGS = {"full": qwen2(24, 896, 4864, 14, 2, 32768), "tiny": qwen2(2, 96, 160, 12, 2, 256)}


def _model(config):
    with torch.device("meta"):
        model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**config)).bfloat16()
    fsdp.sharded(model).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.to_local().data.view(torch.int16).random_(0, 1 << 14)
    return model


def _change_one_percent(model):
    for parameter in model.parameters():
        bits = parameter.to_local().data.view(torch.int16).view(-1)
        # One in each hundred, at a random place, so that no element changes twice.
        places = 100 * torch.arange(len(bits) // 100)
        bits[places + torch.randint_like(places, 100)] ^= 1


def _count_traffic():
    """Make every way of sending add its bytes, once for each receiver, to the returned list."""
    sent, others = [], dist.get_world_size() - 1
    broadcast, batch, reduce = dist.broadcast, dist.batch_isend_irecv, dist.all_reduce

    def counted_broadcast(tensor, source, *args, **options):
        if dist.get_rank() == source:
            sent.append(tensor.nbytes * others)
        return broadcast(tensor, source, *args, **options)

    def counted_batch(posts):
        sent.extend(post.tensor.nbytes for post in posts if post.op is dist.isend)
        return batch(posts)

    def counted_reduce(tensor, *args, **options):
        sent.append(tensor.nbytes * others)
        return reduce(tensor, *args, **options)

    dist.broadcast, dist.batch_isend_irecv = counted_broadcast, counted_batch
    dist.all_reduce = counted_reduce
    return sent


def _rank(config, repeats):
    model, sent = _model(config), _count_traffic()

    def full_tensors():
        for parameter in model.parameters():
            yield parameter.detach().full_tensor()
            sent.append(parameter.to_local().nbytes * (dist.get_world_size() - 1))

    def changes(deltas):
        yield from deltas.changes()
        deltas.commit()

    to_all, to_first = (WeightDeltas(model, model.config, ranks=ranks) for ranks in (None, 0))
    contenders = {
        "full_tensor": full_tensors,
        "stream": lambda: iter_hf_weights(model, model.config),
        "deltas": lambda: changes(to_all),
        "stream to rank 0": lambda: iter_hf_weights(model, model.config, ranks=0),
        "deltas to rank 0": lambda: changes(to_first),
    }
    figures = {name: [] for name in contenders}
    for _ in range(repeats):
        _change_one_percent(model)
        for name, contender in contenders.items():
            dist.barrier()
            sent.clear()
            start, cpu = time.perf_counter(), time.process_time()
            for _ in contender():
                pass
            dist.barrier()
            figures[name].append(
                (time.perf_counter() - start, sum(sent), time.process_time() - cpu)
            )
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", choices=CONFIGS, default="full")
    parser.add_argument("--layers", type=int, help="build only this many layers")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5, help="calls per median (default: 5)")
    arguments = parser.parse_args()
    config = CONFIGS[arguments.scale]
    config["num_hidden_layers"] = arguments.layers or config["num_hidden_layers"]
    ranks = run_ranks(arguments.ranks, _rank, config, arguments.repeats, timeout=600)
    seconds = {name: statistics.median(run[0] for run in runs) for name, runs in ranks[0].items()}
    sent = {name: sum(rank[name][-1][1] for rank in ranks) for name in seconds}
    for name in seconds:
        cpu = sum(statistics.median(run[2] for run in rank[name]) for rank in ranks)
        print(f"{name:<18}{seconds[name]:6.2f} s{cpu:7.3f} CPU s{sent[name] / 1e6:9.1f} MB sent")
    missed = False
    for to in ("", " to rank 0"):
        deltas, stream = "deltas" + to, "stream" + to
        share, ratio = sent[deltas] / sent[stream], seconds[deltas] / seconds[stream]
        print(f"{deltas}: {share:.1%} of the bytes (target 4%), {ratio:.2f} of the time (target 1)")
        missed |= share > 0.04 or ratio > 1
    return int(missed and arguments.scale == "full")


if __name__ == "__main__":
    sys.exit(main())
