"""The built-in families and formats, which register as any plugin does."""

from collections.abc import Iterable

from unshard.arch import Spec
from unshard.arch.deepseek_v3 import DEEPSEEK_V3
from unshard.arch.glm4_moe import GLM4_MOE
from unshard.arch.gpt_oss import GPT_OSS
from unshard.arch.kimi_k2 import KIMI_K2
from unshard.arch.llama import LLAMA
from unshard.arch.mistral import MISTRAL
from unshard.arch.mixtral import MIXTRAL
from unshard.arch.qwen2 import QWEN2
from unshard.arch.qwen2_moe import QWEN2_MOE
from unshard.arch.qwen3 import QWEN3
from unshard.arch.qwen3_moe import QWEN3_MOE
from unshard.converters.sources import FORMATS, Checkpoint
from unshard.registry.hooks import hookimpl


@hookimpl
def unshard_architectures() -> Iterable[Spec]:
    dense = LLAMA, MISTRAL, QWEN2, QWEN3
    return *dense, MIXTRAL, QWEN2_MOE, QWEN3_MOE, DEEPSEEK_V3, KIMI_K2, GLM4_MOE, GPT_OSS


@hookimpl
def unshard_formats() -> Iterable[type[Checkpoint]]:
    return FORMATS
