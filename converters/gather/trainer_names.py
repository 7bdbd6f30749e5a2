"""Rename the tensors of a trainer that has its own model code, such as torchtitan."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence

from unshard.arch import Spec, UnshardError
from unshard.arch.errors import listing
from unshard.arch.language import linking
from unshard.arch.names import transformers
from unshard.arch.names.rewrites import Rewrite, Rewrites, renamed
from unshard.arch.names.trainer_names import TrainerNames
from unshard.converters.configs.hf_config import Config, class_of, language_config
from unshard.converters.findings import Findings
from unshard.converters.gather.rewrite_steps import Stepper
from unshard.converters.tensors.lazy import LazyTensor, Tensors

log = logging.getLogger(__name__)
_LAYER = re.compile(r".*?\.\d+\.")


def trainer_of(
    names: Collection[str], trainers: Sequence[TrainerNames], spec: Spec | None, config: Config
) -> TrainerNames | None:
    """Return the trainer whose own names these are, or `None` if they are transformers'."""
    hf_class = spec.hf_class() if spec else class_of(config)
    marked = [t for t in trainers if any(map(re.compile(t.marker).fullmatch, names))]
    if not marked or _has_hubs_embedding(names, hf_class, config):
        return None
    # A plugin may add a class to a trainer that is known already.
    trainer = next((trainer for trainer in marked if hf_class in trainer.classes), None)
    if trainer is None:
        known = listing((name for trainer in marked for name in trainer.classes), 20)
        raise UnshardError(
            f"the tensors have {marked[0].trainer}'s names, which unshard knows only for {known}. "
            f"Check the config, or {marked[0].way_out}."
        )
    log.debug("The tensors have %s's names.", trainer.trainer)
    return trainer


def from_trainer(
    stored: Tensors, trainer: TrainerNames, spec: Spec | None, config: Config, findings: Findings
) -> tuple[Tensors, Tensors]:
    """Return the tensors under the class's names, and the tensors that it has no place for."""
    _check_config(trainer, language_config(config, spec), findings)
    stepper, tensors, left_out = Stepper(spec, config), stored, Tensors()
    rewrites = trainer.classes[spec.hf_class() if spec else class_of(config)]
    for rewrite, following in zip(rewrites, [*rewrites[1:], None]):
        made: list[tuple[str, LazyTensor]] = []
        for name, tensor in tensors.items():
            names = rewrite.apply(name)
            if names is None:
                made.append((name, tensor))
            elif names:
                made += stepper.apply(name, names, tensor, rewrite.steps)
            else:
                left_out[name] = tensor
        if not (following and _adds_share(following)):
            made += stepper.joined()
        if len(tensors := dict(made)) < len(made):
            ((twice, _),) = Counter(name for name, _ in made).most_common(1)
            raise UnshardError(f"two tensors would both be {twice}. Save only one of them.")
    tensors = {stepper.scope.text(name): tensor for name, tensor in tensors.items()}
    if spec:
        tensors = _mtp_copies(tensors, spec, config) | tensors
    return tensors, left_out


def _mtp_copies(tensors: Tensors, spec: Spec, config: Config) -> Tensors:
    """Return the copies of the embedding and the head that the Hub keeps in each MTP layer.

    A trainer's MTP layers share those tensors with the main model, and so do not save them.
    """
    layers = {found[0] for found in map(_LAYER.match, tensors) if found}
    originals = {role: link.hf for role, link in linking.roles(spec, config, "lm").items()}
    return {
        name: tensors[originals[role]]
        for name, role in linking.mtp_copies(spec, config).items()
        if name.startswith(tuple(layers)) and originals.get(role) in tensors
    }


def _adds_share(rewrite: Rewrite) -> bool:
    return bool(rewrite.steps) and rewrite.steps[0][0] == "join"


def _check_config(trainer: TrainerNames, config: Config, findings: Findings) -> None:
    for name, value in trainer.config.items():
        if config.get(name, value) != value:
            said = f"{trainer.trainer}'s model has {name} = {value}, but the config has"
            findings.mismatch(f"{said} {config[name]}")
    findings.unproven.append(
        f"That the config's RoPE and epsilon are the run's: {trainer.trainer} keeps them in its "
        "code."
    )


def _has_hubs_embedding(names: Collection[str], hf_class: str, config: Config) -> bool:
    """Return whether the embedding has the name that the Hub gives this class's embedding."""
    facts = transformers.facts(hf_class, config.get("model_type"))
    renames = (transformers.rewrites(hf_class, config) or Rewrites()).renames
    return facts is not None and renamed(facts.embedding or "", renames) in names
