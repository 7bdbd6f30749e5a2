"""Megatron-LM's own start of a run, up to the first step. For use inside a job of `peers`."""

import contextlib
import io
import os
import sys
from types import SimpleNamespace

import torch
from megatron.core.enums import ModelType
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import attention, multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import moe_utils
from megatron.training import argument_utils, arguments, global_vars, initialize, training
from peers import cpu, engine

_CPU = torch.device("cpu")
# What any run chooses for itself, and what a CPU needs. None of it describes the model.
_JOB = """
    --micro-batch-size 1 --global-batch-size 4 --train-iters 1 --lr 0 --mock-data
    --tokenizer-type NullTokenizer --distributed-backend gloo --use-cpu-initialization
    --no-one-logger --no-gradient-accumulation-fusion --no-rope-fusion --no-masked-softmax-fusion
    --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-persist-layer-norm
    --moe-token-dispatcher-type allgather
"""


def start(folder, vocabulary, flags):
    """The chunks and the optimizer after `--load FOLDER --use-checkpoint-args FLAGS`."""
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    torch.cuda.get_device_capability = lambda *args: (9, 0)
    arguments.get_device_arch_version = lambda: 9
    training.report_memory = lambda *args, **kwargs: None
    # torch refuses `device("cuda", "cpu")`.
    rotary_pos_embedding.torch = SimpleNamespace(**vars(torch) | {"device": lambda *_: _CPU})
    given = ["--load", str(folder), "--use-checkpoint-args", "--vocab-size", str(vocabulary)]
    sys.argv = ["pretrain_gpt.py", *_JOB.split(), *given, *flags]
    with contextlib.redirect_stdout(io.StringIO()):
        args = arguments.parse_and_validate_args()
        run = argument_utils.pretrain_cfg_container_from_args(args)
        global_vars.set_run_config(run)
        run.validate()
        # Megatron-LM makes these groups only where it finds a GPU.
        cpu.init_parallel(
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            args.virtual_pipeline_model_parallel_size,
            args.expert_model_parallel_size,
            args.expert_tensor_parallel_size,
        )
        initialize.initialize_megatron(
            allow_no_cuda=True, training=True, skip_dependency_compilation=True
        )
        models, optimizer, _ = training.setup_model_and_optimizer(
            ModelType.encoder_or_decoder,
            cfg_container=run,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
    return models, optimizer


def let_local_layers_compute():
    """Even the local layer spec ends in TransformerEngine's norm, and cannot size MLA's values."""

    def normalise(self, hidden):
        functional, shape = torch.nn.functional, self.weight.shape
        scale = self.weight + self.zero_centered_gamma
        if isinstance(self, engine.RMSNorm):
            return functional.rms_norm(hidden, shape, scale, self.eps)
        return functional.layer_norm(hidden, shape, scale, self.bias, self.eps)

    def build(self, *args, k_channels=None, v_channels=None, **kwargs):
        plain(self, *args, **kwargs)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    plain, DotProductAttention.__init__ = DotProductAttention.__init__, build
    attention.SplitAlongDim = moe_utils.te_general_gemm = None
    multi_latent_attention.HAVE_TE = False
    torch.cuda.Stream.record_event = lambda self: self
    engine.RMSNorm.forward = engine.LayerNorm.forward = normalise
