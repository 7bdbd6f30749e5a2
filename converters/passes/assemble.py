"""Put a checkpoint's tensors, and those that its base supplies, together as one model."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from unshard.arch import Link, Spec
from unshard.arch.errors import listing
from unshard.arch.language.spec import HeadKind
from unshard.arch.megatron.modules import MTP
from unshard.arch.names.adapters import root_of
from unshard.arch.names.tensor_names import class_tensors
from unshard.arch.names.transformers import CONTAINERS, POOLER, SCORE, USUAL_HEAD, token_head
from unshard.converters.configs.hf_config import Config, class_of
from unshard.converters.findings import Findings
from unshard.converters.gather.gatherer import Contents
from unshard.converters.gather.hf_forms import mtp_copies_in_form
from unshard.converters.gather.link_table import LinkTable
from unshard.converters.gather.to_hf import hf_tensors, link_table_of
from unshard.converters.hf_model import HfModel
from unshard.converters.passes.completeness import stacks_in
from unshard.converters.passes.norm_offsets import with_norm_offsets
from unshard.converters.passes.tying import ties_head
from unshard.converters.tensors.lazy import LazyTensor, Tensors, with_rows


def assemble(
    checkpoint: Contents, spec: Spec | None, config: Config, head: HeadKind, findings: Findings
) -> HfModel:
    """Return the checkpoint's tensors under Hugging Face's names, with the rest from its base."""
    if checkpoint.base and _head_follows(checkpoint, config, spec):
        checkpoint.base.heads.chosen.pop("lm_head", None)
    if spec:
        return _by_spec(checkpoint, spec, config, head, findings)
    return _by_name(checkpoint, config, head, findings)


def _head_follows(own: Contents, config: Config, spec: Spec | None) -> bool:
    """Tell whether the run saved a tied embedding alone. The base's copy of it is then stale."""
    has_embedding = own.heads.names.get("embedding") in own.body
    return has_embedding and "lm_head" not in own.heads.tensors and ties_head(config, spec)


def _by_spec(
    own: Contents, spec: Spec, config: Config, head: HeadKind, findings: Findings
) -> HfModel:
    """Assemble a model of a registered family, whose links prove each tensor's name and shape."""
    if own.producer_spec:
        findings.problems += spec.unmet_needs(config)
    link_table = _follow_links(own, spec, config, head, findings)
    roles = {role: link.hf for role, link in link_table.roles.items()}
    tensors = dict(own.hf_tensors)
    if base := own.base:
        _drop_resized(base, own.hf_tensors, roles)
        theirs = _follow_links(base, spec, config, head, findings)
        groups = {
            name: freezable_part(spec, name, theirs.by_hf.get(name)) for name in base.hf_tensors
        }
        tensors = _supplied(own, base.hf_tensors, groups, roles, findings) | tensors
        for name, tensor in base.hf_tensors.items():
            if name in tensors and any(link.padded for link in link_table.by_hf.get(name, ())):
                tensors[name] = with_rows(tensors[name], tensor.shape[0])
        if own.adapter_only:
            own.present |= base.present
    for name, role in mtp_copies_in_form(link_table.spec, config).items():
        original = tensors.get(roles.get(role, "")) or tensors.get(roles.get("embedding", ""))
        if original and role in roles and any(source.producer_spec for source in own.with_base):
            tensors.setdefault(name, original)
    return HfModel(
        tensors=tensors,
        config=config,
        spec=spec,
        head=head,
        roles=roles,
        names=own.hf_names,
        link_table=link_table,
        findings=findings,
    )


def _follow_links(
    source: Contents, spec: Spec, config: Config, head: HeadKind, findings: Findings
) -> LinkTable:
    """Fill a source's `hf_tensors` by the spec's links, and return the table of those links."""
    link_table = link_table_of(source, spec, config, head)
    tensors, source.present = hf_tensors(
        source, source.heads.chosen, link_table, config, findings.problems
    )
    source.hf_tensors = with_norm_offsets(tensors, link_table) if source.producer_spec else tensors
    return link_table


def _drop_resized(base: Contents, trained: Tensors, roles: dict[str, str]) -> None:
    """Remove the base's embedding and head where the run saved them with another vocabulary."""

    def is_resized(name: str | None, tensor: LazyTensor) -> bool:
        is_role = name in roles.values() and name in trained
        return is_role and tensor.shape[:1] != trained[str(name)].shape[:1]

    for name in [name for name, tensor in base.body.items() if is_resized(name, tensor)]:
        base.left_out[name] = base.body.pop(name)
    head = base.heads.chosen.get("lm_head")
    if head and is_resized(roles.get("lm_head"), head):
        del base.heads.chosen["lm_head"]


def freezable_part(spec: Spec, name: str, links: Sequence[Link] | None) -> str | None:
    """Return the part that a tensor is in, if a run may freeze that part as a whole."""
    layer = links[0].layer if links else None
    for part in spec.parts:
        if part.hf and f"{name}.".startswith(f"{part.hf}."):
            return part.hf
    for glob in (*spec.unsaved, *spec.language.unsaved, *(() if links else spec.hf_only)):
        if fnmatchcase(name, glob):
            return glob.removesuffix(".*")
    return "the MTP layers" if not links or (layer and layer.stack.endswith(MTP)) else None


def _supplied(
    own: Contents,
    from_base: Tensors,
    groups: dict[str, str | None],
    roles: dict[str, str],
    findings: Findings,
) -> Tensors:
    """Return the tensors that the base supplies.

    A gap in a part that the checkpoint has begun may be a missing shard, so the base fills such a
    gap only if the save is known to leave frozen weights out. `groups` has each tensor's part.
    """
    from_own = own.hf_tensors
    emptied = [n for n, t in from_own.items() if not t.pieces and from_base.get(n, t).pieces]
    if emptied:
        findings.problems.append(
            f"the checkpoint holds {listing(emptied, 3)} as empty tensors, as ZeRO-3 saves those "
            "that it did not gather. Convert the run's DeepSpeed folder (global_step...) instead."
        )
    if own.adapter_only:
        return from_base
    groups = groups | _bodies(groups, from_own)
    groups |= _around_inner_model(own, groups, roles.get("lm_head", USUAL_HEAD))
    begun = {None, *(groups.get(name) for name in from_own)}
    wanted = (name for name in from_base if name not in from_own)
    frozen = own.catalogue.only_trained
    taken = {name: from_base[name] for name in wanted if frozen or groups[name] not in begun}
    if taken and own.catalogue.doubt:
        findings.problems.append(own.catalogue.doubt)
    elif taken:
        parts = dict.fromkeys(n if groups[n] in begun else groups[n] for n in taken)
        findings.assume(f"Taken from the base, as the run did not save it: {listing(parts, 4)}.")
    return taken


def _around_inner_model(own: Contents, groups: dict[str, str | None], head: str) -> dict[str, str]:
    """Make a part of each module that lies outside the inner model which the run trained."""
    module = head.removesuffix(".weight")
    in_head = [name for name in groups if name.startswith(f"{module}.")]
    parts = dict.fromkeys(in_head if own.lacks_head else (), module)
    if inner := tuple(f"{root.rpartition('.')[0]}." for root in own.moves):
        loose = (name for name, part in groups.items() if not part and name not in in_head)
        parts |= {n: root_of(n) for n in loose if not own.hf_names.in_memory(n).startswith(inner)}
    return parts


def _bodies(groups: dict[str, str | None], from_own: Tensors) -> dict[str, str]:
    """Make each module of a tower a part, if the run trained the projector and not the layers."""
    modules: dict[str, str] = {}
    for part in set(filter(None, groups.values())):
        names = [name for name in groups if groups[name] == part and name.startswith(f"{part}.")]
        own = {n: f"{part}.{n.removeprefix(f'{part}.').partition('.')[0]}" for n in names}
        stacks = stacks_in(name.rpartition(".")[0] for name in names)  # Not a plain Sequential.
        layers = max(stacks, key=lambda s: sum(n.startswith(f"{s}.") for n in names), default=None)
        held = [name for name in names if name in from_own]
        if layers and held and not any(name.startswith(f"{layers}.") for name in held):
            modules |= own
    return modules


def _by_name(own: Contents, config: Config, head: HeadKind, findings: Findings) -> HfModel:
    """Assemble a model that has no spec. Its tensors keep their names, or take the base's."""
    base = own.base
    roles = _roles(own, base or own, head)
    renamed = {}
    if base and not own.hf_names.known:
        adapted = (f"{module}.weight" for module in own.factors)
        renamed = _counterparts([*own.body, *adapted], [*base.body, roles["lm_head"]])

    def named(source: Contents) -> Tensors:
        body = {renamed.get(n, n) if source is own else n: t for n, t in source.body.items()}
        bias = roles["lm_head"].removesuffix("weight") + "bias"
        dropped = body.pop(bias, None) if head != "lm" else None
        if dropped and source is own:
            findings.leave_out(f"The model's {bias} is left out; --head chooses between the heads.")
        return body | {roles[role]: tensor for role, tensor in source.heads.chosen.items()}

    own.hf_tensors = named(own)
    tensors = dict(own.hf_tensors)
    if base:
        base.hf_tensors = from_base = named(base)
        strays = [name for name in own.body if renamed.get(name, name) not in base.body]
        strays = [name for name in strays if not _is_new_head(name, config)]
        if not own.hf_names.known:
            # A model with its own code may add a module to its base, as LLaVA adds a projector.
            added = {t for tensors in own.catalogue.beside.values() for t in tensors.values()}
            strays = [name for name in strays if own.body[name] not in added]
        if strays:
            findings.problems.append(
                f"the checkpoint holds {listing(strays, 4)}, which the base does not have. "
                "Check that the base is the run's."
            )
        groups = {name: _top_module(name, roles) for name in from_base}
        tensors = _supplied(own, from_base, groups, roles, findings) | tensors
        if gaps := [n for n in from_base if n not in tensors and n != roles["lm_head"]]:
            findings.problems.append(
                f"the checkpoint lacks {listing(gaps, 4)}, which the base has. That is no whole "
                "part, so a shard may be missing. Check that the checkpoint was copied whole."
            )
    return HfModel(
        tensors=tensors,
        config=config,
        spec=None,
        head=head,
        roles=roles,
        names=replace(own.hf_names, in_base=renamed),
        findings=findings,
    )


def _is_new_head(name: str, config: Config) -> bool:
    """Tell whether a tensor is in a module that transformers adds when it loads a base."""
    tensors = class_tensors(class_of(config), config)
    in_head = tensors is not None and name in tensors.known and not name.startswith(tensors.body)
    return f".{POOLER}." in name or (in_head and class_of(config).endswith("Classification"))


def _roles(own: Contents, stored: Contents, head: HeadKind) -> dict[str, str]:
    """Return the names of the embedding and the heads in a model that has no spec."""
    language = stored.heads.names.get("lm_head") or USUAL_HEAD
    score = own.heads.names.get("score", "").removesuffix(".weight")
    score = token_head(score, stored.body) if head == "token" else SCORE
    roles = {"lm_head": language, "score": f"{score}.weight", "score_bias": f"{score}.bias"}
    embedding = stored.heads.names.get("embedding")
    return roles | ({"embedding": embedding} if embedding else {})


def _top_module(name: str, roles: dict[str, str]) -> str | None:
    """Return the tower, or other large module beside the language model, that holds a tensor."""
    steps, language = name.split("."), roles.get("embedding", "").split(".")[:-2]
    shared = next((n for n, (a, b) in enumerate(zip(steps, language)) if a != b), len(language))
    inner = steps[shared + 1 : -1]
    if not inner or re.fullmatch(r"\d+", inner[0]) or name in roles.values():
        return None
    return ".".join(steps[: shared + 1])


def _counterparts(names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """Map each name that is not known to the only known name that differs just by containers."""

    def core(name: str) -> tuple[str, ...]:
        return tuple(step for step in name.split(".") if step not in CONTAINERS)

    alike = defaultdict(list)
    for name in known:
        alike[core(name)].append(name)
    found = {name: alike[core(name)] for name in names}
    return {name: same[0] for name, same in found.items() if len(same) == 1 and same != [name]}
