"""Sorting what a source stored into the model's body, its heads and its LoRA factors."""

import re
from dataclasses import dataclass, field

from unshard.arch import Spec, UnshardError
from unshard.arch.errors import listing
from unshard.arch.language import linking
from unshard.arch.megatron.modules import MTP
from unshard.arch.megatron.settings import PARALLEL_SIZES
from unshard.arch.names import adapters, torchtitan, transformers
from unshard.arch.names.adapters import factor_of
from unshard.converters.configs.hf_config import Config, class_of, language_config, with_language
from unshard.converters.findings import Findings, Mismatch
from unshard.converters.gather.dist_keys import from_keys
from unshard.converters.gather.find_heads import Heads, take_heads
from unshard.converters.gather.hf_names import HfNames
from unshard.converters.gather.producer_spec import ProducerSpec
from unshard.converters.gather.producers import detect
from unshard.converters.gather.ranks import join_ranks
from unshard.converters.gather.unwrap import unwrap
from unshard.converters.sources.catalogue import Catalogue
from unshard.converters.tensors.lazy import Tensors

_IN_MTP = re.compile(rf"(?<![^.]){re.escape(MTP)}\.(\d{{1,3}})\.")


@dataclass(kw_only=True)
class Contents:
    """One source's whole tensors, sorted by kind. Only the steps before `HfModel` see this."""

    catalogue: Catalogue
    """The source's catalogue, with the shards of each tensor joined."""
    hub: HfNames
    layout: ProducerSpec | None = None
    """For a Megatron model, whose names the body then has. Any other has the Hub's."""
    body: Tensors = field(default_factory=dict)
    heads: Heads = field(default_factory=Heads)
    factors: dict[str, Tensors] = field(default_factory=dict)
    """Each adapted module's LoRA tensors."""
    saved: set[str] = field(default_factory=set)
    """Tensors that PEFT trained whole, as `modules_to_save`."""
    left_out: Tensors = field(default_factory=dict)
    """Tensors that the Hub's model has no place for."""
    adapter_only: bool = False
    """Whether the source holds adapters without the weights that they adapt."""
    base: "Contents | None" = None
    """The model that the run started from, if one was given."""
    hf_tensors: Tensors = field(default_factory=dict)
    """The body and the chosen head under Hugging Face's names. `assemble` fills this."""
    present: set[str] = field(default_factory=set)
    """The names of `hf_tensors`, and of the tensors that are stored but were found faulty."""

    @property
    def with_base(self) -> list["Contents"]:
        """This source, and then its base if it has one."""
        return [self, self.base] if self.base else [self]

    @property
    def lacks_base(self) -> bool:
        """Whether the weights that the adapters adapt are nowhere to be had."""
        return self.adapter_only and self.base is None


def gather(
    stored: Catalogue,
    spec: Spec | None,
    config: Config,
    findings: Findings,
    producer: str | None = None,
    hub_names: bool = True,
) -> Contents:
    """Join a source's shards, and sort the whole tensors into body, heads and LoRA factors."""
    catalogue, layout = stored, None
    if stored.naming == "megatron":
        assert spec is not None
        sized = with_language(config, spec, **{spec.language.mtp_count: mtp_in(stored)})
        layout = detect(stored, spec, sized, stored.producer, producer)
        if stored.in_rank_order:
            _check_sections_apart(stored, layout)
        catalogue = whole_tensors(stored, layout, findings)
    unwrapped = unwrap(catalogue, megatron=layout is not None)
    contents = Contents(
        catalogue=catalogue,
        hub=HfNames(),
        layout=layout,
        body=unwrapped.body,
        factors=unwrapped.factors,
        saved=unwrapped.saved,
        adapter_only=unwrapped.adapter_only,
    )
    if layout:
        contents.hub = HfNames.of(spec, config)
    elif hub_names and not is_quantised(contents.body):
        contents.hub = hub = HfNames.of(spec, config, list(contents.body))
        contents.body = _with_base_prefix(contents.body, spec, config)
        if hub.foreign:
            _check_torchtitan(config, findings)
        recent = not str(config.get("transformers_version")).startswith("4.")
        in_memory = recent and not stored.exported
        contents.body = hub.tensors(contents.body, in_memory, contents.left_out, findings.notes)
        contents.saved = set(map(hub.on_hub, contents.saved))
    contents.heads = take_heads(contents.body, _names(contents, spec, config), config, bool(spec))
    return contents


def whole_tensors(stored: Catalogue, layout: ProducerSpec, findings: Findings) -> Catalogue:
    catalogue = (join_ranks if stored.chunks else from_keys)(stored, layout, findings)
    if stored.adapters:
        beside = whole_tensors(stored.adapters, layout, findings)
        catalogue.tensors |= beside.tensors
        catalogue.replicas += beside.replicas
    return catalogue


def _check_sections_apart(stored: Catalogue, layout: ProducerSpec) -> None:
    tp = stored.settings.get(PARALLEL_SIZES["tp"])
    for name in stored.tensors if tp != 1 else ():
        factor = factor_of(name, megatron=True)
        link = layout.link(f"{factor.module}.weight" if factor else name)
        fused = not factor or (factor.side == "B" and not factor.part)
        if fused and link and link.cut and link.cut.sections:
            raise UnshardError(
                f"{name} is stored with its sections under one key, and with TP "
                f"{tp or 'not recorded'}: unshard does not read that variant of fsdp_dtensor. "
                "Save it again with `--ckpt-format torch_dist`."
            )


def _check_torchtitan(config: Config, findings: Findings) -> None:
    for name, value in torchtitan.CONFIG.items():
        if config.get(name, value) != value:
            text = f"torchtitan's model has {name} = {value}, but the config has {config[name]}"
            findings.mismatches.append(Mismatch(text, moves_rows=True))
    findings.unproven.append(
        "That the config's RoPE and epsilon are the run's: torchtitan keeps them in its code."
    )


def mtp_in(catalogue: Catalogue) -> int:
    """How many multi-token-prediction layers a Megatron model holds."""
    stages = {chunk.stage: chunk.tensors for chunk in catalogue.chunks} or {
        (0, 0): catalogue.tensors
    }
    numbers = ({int(f[1]) for f in map(_IN_MTP.search, names) if f} for names in stages.values())
    return sum(max(held) + 1 - min(held) for held in numbers if held)


def is_quantised(tensors: Tensors) -> bool:
    narrow = (t for t in tensors.values() if len(t.shape) > 1 and not t.dtype.castable)
    return any(t.dtype.floating or t.dtype.name in ("int8", "uint8", "int32") for t in narrow)


def _with_base_prefix(body: Tensors, spec: Spec | None, config: Config) -> Tensors:
    """Some models were published without their head, and so without the prefix of their body."""
    facts = transformers.facts(
        spec.hf_class() if spec else class_of(config), config.get("model_type")
    )
    prefix, _, rest = (facts.embedding or "").partition(".") if facts else ("", "", "")
    if not (facts and rest in body) or any(name.startswith(f"{prefix}.") for name in body):
        return body
    heads = tuple(f"{module}." for module in (*transformers.HEADS, *adapters.VALUE_HEADS))
    return {name if name.startswith(heads) else f"{prefix}.{name}": t for name, t in body.items()}


def _names(contents: Contents, spec: Spec | None, config: Config) -> dict[str, str]:
    """What this source calls the embedding and the language head, where that is known."""
    if contents.layout:
        return contents.layout.roles
    if spec:
        return {role: link.hf for role, link in linking.roles(spec, config, "lm").items()}
    facts = transformers.facts(class_of(config), config.get("model_type"))
    if not (facts and facts.embedding and contents.hub.known):
        return {}
    embedding = contents.hub.on_hub(facts.embedding)
    partial = contents.catalogue.only_trained and any(
        name.startswith(embedding.partition(".")[0]) for name in contents.body
    )
    if embedding in contents.body or contents.adapter_only or partial:
        return {"embedding": embedding, "lm_head": contents.hub.on_hub(facts.head or "")}
    if "auto_map" in config or "auto_map" in language_config(config, None):
        return {}  # The model's own code may name its tensors otherwise.
    raise UnshardError(
        f"the checkpoint has no {embedding}, so its names ({listing(contents.body, 2)}) are not "
        f"those of transformers' {class_of(config) or config.get('model_type')}. Check the config, "
        "or export the model with the trainer's own tool."
    )
