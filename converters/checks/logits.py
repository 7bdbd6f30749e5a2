"""Running a model in transformers: the one check that does not depend on our own spec."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import log
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.names.transformers import unbuilt_layers
from unshard.converters.configs.hf_config import class_of, language_config, read_config
from unshard.converters.storage.hf_files import ADAPTER_CONFIG, CONFIG, is_tokenizer
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import as_url
from unshard.converters.storage.protocol import StoragePath

TEXT = (
    "The river rose all night, and by morning the water had reached the old stone bridge. "
    "The people of the village carried their books and their bread up the hill, and waited "
    "there until the rain had stopped and the sun came out again."
)


@dataclass
class LogitCheck:
    problems: list[str] = field(default_factory=list)
    loss: float | None = None
    """In nats a token, on a short English text; `None` for a value or reward model."""
    chance_loss: float | None = None
    """What guessing would score."""
    tokenized: bool = True
    """False if bytes stood in for tokens, for want of a tokenizer; the loss then says little."""
    max_abs_diff: float | None = None


def check_logits(model: StoragePath, reference: StoragePath | None, atol: float) -> LogitCheck:
    for folder in filter(None, (model, reference)):
        if as_url(folder):
            raise UnshardError(
                f"--logits needs a local folder, and {folder} is none. Copy it here."
            )
        if not (folder / CONFIG).exists() and (folder / ADAPTER_CONFIG).exists():
            raise UnshardError(
                f"{folder} is an adapter, and --logits needs a whole model. Convert with "
                "`--lora merge`, and check that."
            )
    result = LogitCheck()
    with quiet_transformers("--logits"):
        import torch

        config = read_config(model)[1]
        text = language_config(config)
        vocab, longest = text.get("vocab_size") or 256, text.get("max_position_embeddings") or 64
        ids = _token_ids(model, vocab) or (reference and _token_ids(reference, vocab))
        result.tokenized = bool(ids)
        ids = ids or [byte % vocab for byte in TEXT.encode()]
        tokens = torch.tensor([ids[: min(longest, 64)]])
        # Two models with equal values must get equal arithmetic; one alone needs no more memory.
        dtype = torch.float32 if reference else "auto"
        logits = _run(model, tokens, dtype, result.problems)
        if logits is None:
            return result
        if not logits.isfinite().all():
            result.problems.append("the logits hold NaN or inf")
        elif logits.ndim == 3 and logits.shape[-1] >= vocab:
            result.loss = float(torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:]))
            result.chance_loss = log(vocab)
        wanted = _run(reference, tokens, dtype, result.problems) if reference else None
        if wanted is not None and wanted.shape != logits.shape:
            result.problems.append(f"the logits are {list(logits.shape)}, not {list(wanted.shape)}")
        elif wanted is not None:
            gap = float((logits - wanted).abs().max())
            result.max_abs_diff = gap if gap < float("inf") else None
            if not gap <= atol:
                result.problems.append(f"the logits differ from the reference's by up to {gap:.3g}")
    return result


@contextmanager
def quiet_transformers(needed_for: str) -> Iterator[Any]:
    try:
        import torch  # noqa: F401
        import transformers
    except ImportError as error:
        raise UnshardError(
            f"{needed_for} needs torch and transformers ({error}). Install them."
        ) from None
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def model_class(name: str | None) -> Any:
    import transformers

    found = getattr(transformers, name or "AutoModelForCausalLM", None)
    if not hasattr(found, "from_pretrained"):
        raise UnshardError(
            f"transformers {transformers.__version__} has no {name}, and unshard runs no remote "
            "code. Upgrade transformers, or load the model yourself."
        )
    return found


def _load(folder: StoragePath, dtype: Any, problems: list[str]) -> Any:
    """The model, or `None`. Keys that transformers misses or does not expect go to `problems`."""
    import transformers

    config = read_config(folder)[1]
    kind = model_class(class_of(config))
    options = {"torch_dtype" if transformers.__version__.startswith("4.") else "dtype": dtype}
    if hasattr(kind, "set_experts_implementation"):
        # The grouped kernels refuse widths that are not multiples of 16 bytes.
        options["experts_implementation"] = "eager"
    try:
        model, info = kind.from_pretrained(
            folder,
            output_loading_info=True,
            local_files_only=True,
            trust_remote_code=False,
            **options,
        )
    except Exception as error:  # transformers raises many kinds for a folder that it rejects.
        problems.append(f"transformers cannot load {folder}: {' '.join(str(error).split())}")
        return None
    unbuilt = unbuilt_layers(config)
    for fault in ("missing", "unexpected", "mismatched"):
        if keys := sorted(str(k) for k in info[f"{fault}_keys"] if not str(k).startswith(unbuilt)):
            problems.append(f"transformers finds {fault} keys in {folder}: {listing(keys)}")
    return model.eval()


def _run(folder: StoragePath, tokens: Any, dtype: Any, problems: list[str]) -> Any:
    import torch

    model = _load(folder, dtype, problems)
    try:
        with torch.no_grad():
            return None if model is None else model(tokens).logits.float()
    except Exception as error:
        problems.append(f"transformers cannot run {folder}: {' '.join(str(error).split())}")
        return None


def _token_ids(folder: StoragePath, vocab: int) -> list[int]:
    from transformers import AutoTokenizer

    if not any(map(is_tokenizer, names_in(folder))):
        return []
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        ids: list[int] = tokenizer(TEXT)["input_ids"]
    except Exception:  # Bytes stand in, and the result says so.
        return []
    return ids if len(ids) > 1 and max(ids) < vocab else []
