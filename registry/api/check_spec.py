"""`check_spec`: compare a spec with the transformers class and the Megatron model that it links."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from unshard.arch import Spec, UnshardError
from unshard.arch.errors import listing
from unshard.arch.language import linking
from unshard.converters.configs.hf_config import Config, finished, normalised, with_language
from unshard.converters.findings import Problems
from unshard.converters.gather.cuts import needs_a_cut
from unshard.converters.gather.hf_names import HfNames
from unshard.converters.gather.to_hf import link_table_for_hf
from unshard.converters.live.hf_objects import config_dict
from unshard.converters.loading.pretrained import model_class, quiet_transformers
from unshard.converters.tensors.dtypes import FLOAT32
from unshard.converters.tensors.lazy import LazyTensor, zeros
from unshard.registry.api.live.stream import iter_hf_weights
from unshard.registry.lookup import get_spec


def check_spec(
    spec: str | Spec, config: Any, model: Any = None, *, atol: float = 1e-3
) -> float | None:
    """Raise `UnshardError` unless a spec gives the tensors that transformers' class has.

    Args:
        spec: The spec, or the name of a registered one.
        config: A config of a tiny model of the family.
        model: A megatron-core model that was built from that config, with one pipeline stage.
            transformers must then also reproduce its logits from the exported weights. The model
            has random weights during the call, and gets its own back afterwards.
        atol: The largest difference of logits that passes.

    Returns the largest difference of the logits, or `None` if no model was given.

    Example:
        check_spec(spec, {"hidden_size": 32, "num_hidden_layers": 2, ...}, model)
    """
    spec = get_spec(spec)
    fields = finished(normalised(config_dict(config)), spec, None)
    _check_cuts(spec, fields)
    with quiet_transformers("check_spec"):
        kind = model_class(spec.hf_class())
        own = {k: v for k, v in fields.items() if k not in ("model_type", "dtype", "torch_dtype")}
        _check_tensors(spec, fields, kind(kind.config_class(**own)))
        if model is None:
            return None
        gap = _logit_gap(spec, fields, model, kind, kind.config_class(**own))
    if not gap <= atol:
        raise UnshardError(
            f"with the {spec.name} spec, transformers' logits differ from Megatron's by {gap:.3g}. "
            "A rule puts rows in the wrong place, or the two models' settings differ."
        )
    return gap


def _check_cuts(spec: Spec, config: Config) -> None:
    """Refuse a spec that could not join the shards of two TP ranks."""
    uses = Counter(link.megatron for link in linking.sample(spec, config))
    links = (link for link in linking.sample(spec, config) if link.cut is None)
    if undeclared := dict.fromkeys(
        k.megatron for k in links if needs_a_cut(k, uses[k.megatron] > 1)
    ):
        raise UnshardError(
            f"the spec regroups the rows of {listing(undeclared, 2)}, but declares no cut for it, "
            "so it would be refused at TP=2. Give those links a `cut`, or use the `fused` rule."
        )


def _lazy(state: Mapping[str, Any]) -> dict[str, LazyTensor]:
    return {name: zeros(tuple(tensor.shape), FLOAT32) for name, tensor in state.items()}


def _check_tensors(spec: Spec, config: Config, model: Any) -> None:
    """Refuse if the spec's names and shapes are not those of a transformers model."""
    state = HfNames.of(spec, config).tensors(_lazy(model.state_dict()), True, {}, [])
    wanted = {name: tensor.shape for name, tensor in state.items()}
    without_mtp = with_language(config, spec, **{spec.language.mtp_count: 0})
    link_table = link_table_for_hf(spec, without_mtp, "lm", wanted)
    made = {name: links[0].hf_shape for name, links in link_table.by_hf.items()}
    name, problems = type(model).__name__, Problems()
    if absent := [key for key in wanted if key not in made]:
        problems.append(f"{name} has {listing(absent)}, which the spec does not make.")
    if extra := [key for key in made if key not in wanted]:
        problems.append(f"the spec makes {listing(extra)}, which {name} does not have.")
    problems += [
        f"the spec makes {key} {list(shape)}, but {name} has {list(wanted[key])}."
        for key, shape in made.items()
        if wanted.get(key, shape) != shape
    ][:8]
    problems.refuse()


def _logit_gap(spec: Spec, config: Config, model: Any, kind: Any, hf_config: Any) -> float:
    """Return the largest difference between a Megatron model's logits and its export's."""
    import torch

    from unshard.converters.live.modules import position, unwrap

    chunk, *others = unwrap(model)
    if others or position(chunk)["pp"][1] > 1:
        raise UnshardError("check_spec runs the model itself, so build it with one pipeline stage.")
    length, vocab = 12, spec.scope(config).size("vocab_size")
    tokens = torch.randint(vocab, (2, length), generator=torch.Generator().manual_seed(0))
    device = next(chunk.parameters()).device
    with torch.no_grad(), _randomised(chunk):
        weights = iter_hf_weights(chunk, config, arch=spec, dtype="float32", allow_mismatch=True)
        state = {name: tensor.cpu() for name, tensor in weights}
        places = torch.arange(length, device=device).expand(2, length)
        future = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).triu(1)
        wanted = chunk(tokens.to(device), places, future, runtime_gather_output=True)
        exported = kind.from_pretrained(None, config=hf_config, state_dict=state)
        logits = exported.float().eval()(tokens).logits
    return float((logits - wanted[..., :vocab].float().cpu()).abs().max())


@contextmanager
def _randomised(chunk: Any) -> Iterator[None]:
    """Add noise to the weights, since fresh norms are all ones and would hide a swap of two."""
    import torch

    from unshard.converters.live.modules import named_tensors

    tensors, training = [tensor for _, tensor in named_tensors(chunk)], chunk.training
    kept = [tensor.clone() for tensor in tensors]
    try:
        for seed, tensor in enumerate(tensors):
            # Seeded by position, so that ranks that hold copies agree. Shards keep their own part.
            noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))
            tensor += noise.to(tensor) * (0.3 if tensor.ndim == 1 else tensor.shape[-1] ** -0.5)
        chunk.eval()
        yield
    finally:
        chunk.train(training)
        for tensor, values in zip(tensors, kept):
            tensor.copy_(values)
