"""Real megatron-core models on a CPU.

Import this before calling `run_ranks`, so that the ranks inherit Megatron instead of importing it.
Each rank then calls `init_parallel`, once per layout.
"""

import warnings

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # a page about the GPU libraries that are not installed
    from support.megatron_files import (
        case_config,
        case_probe,
        load_case,
        load_dist,
        run_args,
        save_dist,
        save_ranks,
    )
    from support.megatron_models import build_model, logits, randomize, unwrap, wrap
    from support.megatron_patches import init_parallel, patch
    from support.megatron_training import make_optimizer, train_step

__all__ = [
    "build_model",
    "case_config",
    "case_probe",
    "init_parallel",
    "load_case",
    "load_dist",
    "logits",
    "make_optimizer",
    "patch",
    "randomize",
    "run_args",
    "save_dist",
    "save_ranks",
    "train_step",
    "unwrap",
    "wrap",
]
