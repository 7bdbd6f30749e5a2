"""Packages that can be imported, subclassed and used as decorators, and that do nothing else."""

import inspect
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

KERNELS = (
    *("transformer_engine", "transformer_engine_torch", "triton", "mamba_ssm", "fla"),
    *("fast_hadamard_transform", "modelopt"),
)
SERVICES = (
    *("wandb", "mlflow", "comet_ml", "torch.utils.tensorboard", "modelscope", "datasets"),
    "megatron.energon",
)
# Megatron takes its plain paths where these fail to import.
MISSING = [
    f"transformer_engine.pytorch.{name}"
    for name in (
        *("attention.rope", "attention.apply_rotary", "cpp_extensions", "cpu_offload"),
        *("cross_entropy", "ep", "ops.basic.grouped_linear", "permutation"),
        *("ops.BatchedLinear", "optimizers.multi_tensor"),
    )
] + ["triton.backends"]
VERSIONS = {"transformer_engine": "2.12.0", "triton": "3.5.0"}


class _Kind(type):
    def __getattr__(cls, name):
        return _member(cls.__name__, name)


def _member(owner, name):
    whole = f"{owner}.{name}"
    if name.startswith("__") or whole.startswith(tuple(MISSING)):
        raise AttributeError(whole)
    return _Kind(whole, (_Hollow,), {"_direct": whole})


class _Hollow:
    def __new__(cls, *args, **kwargs):
        if "_direct" in vars(cls) and len(args) == 1 and inspect.isfunction(args[0]):
            return args[0]  # @decorator
        return object.__new__(cls)

    def __init__(self, *args, **kwargs):
        pass

    def __call__(self, function=None, *args, **kwargs):
        if args or not callable(function):
            raise NotImplementedError(f"{type(self).__name__} needs a package that is not here")
        return function  # @decorator(...)


class _Module(ModuleType):
    def __getattr__(self, name):
        return vars(self).setdefault(name, _member(self.__name__, name))


class _Importer:
    def __init__(self, packages):
        self._prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path=None, target=None):
        ours = f"{name}.".startswith(self._prefixes) and not name.startswith(tuple(MISSING))
        return ModuleSpec(name, self, is_package=True) if ours else None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        module.__version__ = VERSIONS.get(module.__name__, "1.0.0")


def install(more=()):
    """Installed packages of these names are hidden, so no tracker can start."""
    sys.meta_path.insert(0, _Importer((*KERNELS, *SERVICES, *more)))
