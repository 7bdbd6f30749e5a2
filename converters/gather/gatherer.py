"""Sort what a source stored into the model's body, its heads and its LoRA factors."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from unshard.arch import Spec, UnshardError
from unshard.arch.errors import listing
from unshard.arch.language import linking
from unshard.arch.megatron.modules import MTP
from unshard.arch.megatron.settings import INTERLEAVED_IN_TRAINING, glu_block
from unshard.arch.names import adapters, transformers
from unshard.arch.names.tensor_names import class_tensors, pattern_of
from unshard.arch.names.trainer_names import TrainerNames
from unshard.arch.names.transformers import TOKEN_TABLES
from unshard.converters.configs.hf_config import Config, class_of, language_config, with_language
from unshard.converters.findings import Findings
from unshard.converters.gather.dist_keys import from_keys
from unshard.converters.gather.find_heads import Heads, take_heads
from unshard.converters.gather.hf_forms import HfForm
from unshard.converters.gather.hf_names import HfNames
from unshard.converters.gather.producer_spec import ProducerSpec
from unshard.converters.gather.producers import detect
from unshard.converters.gather.ranks import join_ranks
from unshard.converters.gather.trainer_names import from_trainer, trainer_of
from unshard.converters.gather.unwrap import unwrap
from unshard.converters.sources.catalogue import Catalogue
from unshard.converters.tensors.lazy import Tensors

log = logging.getLogger(__name__)
_IN_MTP = re.compile(rf"(?<![^.]){re.escape(MTP)}\.(\d{{1,3}})\.")


@dataclass(kw_only=True)
class Contents:
    """One source's whole tensors, sorted by kind. Only the steps before `HfModel` see this."""

    catalogue: Catalogue
    """The source's catalogue, with the shards of each tensor joined."""
    hf_names: HfNames
    producer_spec: ProducerSpec | None = None
    """The form of a Megatron model, whose body has Megatron's names. Any other has the Hub's."""
    body: Tensors = field(default_factory=dict)
    """Every tensor that is not a head or a LoRA factor."""
    heads: Heads = field(default_factory=Heads)
    factors: dict[str, Tensors] = field(default_factory=dict)
    """The LoRA tensors of each adapted module."""
    saved: set[str] = field(default_factory=set)
    """The tensors that PEFT trained whole, as `modules_to_save`."""
    tokens: Tensors = field(default_factory=dict)
    """The rows of the trainable tokens of each embedding or head."""
    frozen: Tensors = field(default_factory=dict)
    """The weights that PEFT froze and the save holds anyway, under their names in memory."""
    quant_states: dict[str, Tensors] = field(default_factory=dict)
    """What bitsandbytes records about each quantised module whose weight the save left out."""
    moves: dict[str, str] = field(default_factory=dict)
    """If the run trained an inner model: its name for each root of the whole model's names."""
    lacks_head: bool = False
    """Whether the run trained an inner model that has no head, as `AutoModel` builds."""
    left_out: Tensors = field(default_factory=dict)
    """The tensors that the Hub's model has no place for."""
    adapter_only: bool = False
    """Whether the source holds adapters without the weights that they adapt."""
    base: "Contents | None" = None
    """The model that the run started from, if one was given."""
    hf_form: HfForm = field(default_factory=dict)
    """The form that the tensors get under Hugging Face's names. `gather_sources` fills this."""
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
    trainers: Sequence[TrainerNames] = (),
) -> Contents:
    """Join a source's shards, and sort the whole tensors into body, heads and LoRA factors.

    Args:
        stored: What a checkpoint or a running model holds.
        spec: The model's family. Only a Megatron model needs one.
        config: The model's HF config, which gives the sizes.
        findings: Collects the problems that do not stop the gathering.
        producer: The producer that the user named, if any.
        hub_names: Whether to turn the names that transformers has in memory into the Hub's.
        trainers: The trainers whose own names are known.
    """
    catalogue, producer_spec = stored, None
    if stored.naming == "megatron":
        assert spec is not None
        # A run may leave out the config's MTP layers, or add some.
        sized = with_language(config, spec, **{spec.language.mtp_count: mtp_in(stored)})
        producer_spec = detect(stored, spec, sized, stored.producer, producer)
        log.debug("The tensors have the form that %s builds.", "/".join(producer_spec.producers))
        catalogue = whole_tensors(stored, producer_spec, findings)
    bare = unwrap(catalogue)
    contents = Contents(
        catalogue=catalogue,
        hf_names=HfNames.of(spec, config) if producer_spec else HfNames(),
        producer_spec=producer_spec,
        body=bare.body,
        factors=bare.factors,
        saved=bare.saved,
        tokens=bare.tokens,
        frozen=bare.frozen,
        quant_states=bare.quant_states,
        adapter_only=bare.adapter_only,
    )
    if not producer_spec and hub_names and not is_quantised(contents.body):
        _give_hub_names(contents, spec, config, findings, trainers)
    known = _embedding_and_head_names(contents, spec, config)
    contents.heads = take_heads(contents.body, known, config, has_spec=bool(spec))
    return contents


def whole_tensors(stored: Catalogue, producer_spec: ProducerSpec, findings: Findings) -> Catalogue:
    """Return a Megatron model's tensors whole, with those of any adapters saved beside it."""
    if stored.chunks:
        whole = join_ranks(stored, producer_spec, findings)
    else:
        whole = from_keys(stored, producer_spec, findings)
    if stored.adapters:
        beside = whole_tensors(stored.adapters, producer_spec, findings)
        whole.tensors |= beside.tensors
        whole.replicas += beside.replicas
    _check_adapters_are_plain(whole)
    return whole


def _check_adapters_are_plain(whole: Catalogue) -> None:
    """Refuse adapters that stay interleaved in a save whose weights were put in the plain order."""
    interleaving = whole.settings.get(INTERLEAVED_IN_TRAINING)
    if not isinstance(interleaving, dict) or interleaving.keys() <= whole.settings.keys():
        return
    in_training = {**whole.settings, **interleaving}
    for name in whole.tensors:
        factor = adapters.factor_of(name, megatron=True)
        if factor and factor.module.endswith("linear_fc1") and glu_block(name, in_training):
            raise UnshardError(
                f"the run had {listing(interleaving)}, which interleaves gate and up rows. "
                f"Trainers undo that on saving weights, but not adapters such as {name}. Load "
                "the save in Megatron, and export the running model with save_hf."
            )


def mtp_in(catalogue: Catalogue) -> int:
    """Return how many multi-token-prediction (MTP) layers a Megatron model holds."""

    def count(names: Iterable[str]) -> int:
        numbers = {int(found[1]) for found in map(_IN_MTP.search, names) if found}
        return max(numbers) + 1 - min(numbers) if numbers else 0

    # Each pipeline stage numbers its own layers.
    by_stage = {chunk.stage: chunk.tensors for chunk in catalogue.chunks}
    return sum(map(count, by_stage.values())) if by_stage else count(catalogue.tensors)


def is_quantised(tensors: Tensors) -> bool:
    """Return whether any matrix holds quantised codes, and not plain values."""
    matrices = (t for n, t in tensors.items() if len(t.shape) > 1 and not n.endswith(TOKEN_TABLES))
    narrow = (matrix.dtype for matrix in matrices if not matrix.dtype.castable)
    return any(dtype.floating or dtype.name in ("int8", "uint8", "int32") for dtype in narrow)


def _give_hub_names(
    contents: Contents,
    spec: Spec | None,
    config: Config,
    findings: Findings,
    trainers: Sequence[TrainerNames],
) -> None:
    """Rename the tensors of a model that transformers, or a trainer's own code, built."""
    if trainer := trainer_of(contents.body, trainers, spec, config):
        contents.body, contents.left_out = from_trainer(
            contents.body, trainer, spec, config, findings
        )
    contents.hf_names = hf_names = HfNames.of(spec, config, list(contents.body))
    recent = not str(config.get("transformers_version")).startswith("4.")
    in_memory = recent and not (contents.catalogue.exported or trainer)
    body = _with_base_prefix(contents.body, spec, config)
    contents.body = hf_names.tensors(body, in_memory, contents.left_out, findings.notes)
    contents.saved = set(map(hf_names.on_hub, contents.saved))


def _with_base_prefix(body: Tensors, spec: Spec | None, config: Config) -> Tensors:
    """Add the prefix, such as `model.`, that is missing from a model published without its head."""
    hf_class = spec.hf_class() if spec else class_of(config)
    facts = transformers.facts(hf_class, config.get("model_type"))
    if not (facts and facts.embedding):
        return body
    prefix, _, bare_embedding = facts.embedding.partition(".")
    if bare_embedding not in body or any(name.startswith(f"{prefix}.") for name in body):
        return body
    heads = tuple(f"{module}." for module in (*transformers.HEADS, *adapters.VALUE_HEADS))
    return {name if name.startswith(heads) else f"{prefix}.{name}": t for name, t in body.items()}


def _embedding_and_head_names(
    contents: Contents, spec: Spec | None, config: Config
) -> dict[str, str]:
    """Return this source's names for the `embedding` and the `lm_head`, where they are known."""
    if contents.producer_spec:
        return contents.producer_spec.roles
    if spec:
        return {role: link.hf for role, link in linking.roles(spec, config, "lm").items()}
    facts = transformers.facts(class_of(config), config.get("model_type"))
    if not (facts and facts.embedding and contents.hf_names.known):
        return {}
    embedding = contents.hf_names.on_hub(facts.embedding)
    froze_embedding = contents.catalogue.only_trained and any(
        name.startswith(embedding.partition(".")[0]) for name in contents.body
    )
    if embedding in contents.body or contents.adapter_only or froze_embedding:
        return {"embedding": embedding, "lm_head": contents.hf_names.on_hub(facts.head or "")}
    if "auto_map" in config or "auto_map" in language_config(config):
        return {}  # The model's own code may name its tensors otherwise.
    tensors = class_tensors(class_of(config), config)
    is_optional = tensors and pattern_of(embedding) in tensors.known - tensors.required
    if tensors and is_optional and not tensors.required.isdisjoint(contents.body):
        return {}  # The class saves its embedding in parts, or as another tensor that it shares.
    raise UnshardError(
        f"the checkpoint has no {embedding}, so its names ({listing(contents.body, 2)}) are not "
        f"those of transformers' {class_of(config) or config.get('model_type')}. Check the config, "
        "or export the model with the trainer's own tool."
    )
