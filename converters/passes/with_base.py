"""The checkpoint's tensors, and its base's, as one model."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from unshard.arch import Link, Spec
from unshard.arch.errors import listing
from unshard.arch.language import linking
from unshard.arch.language.spec import HeadKind
from unshard.arch.megatron.modules import MTP
from unshard.arch.names.transformers import CONTAINERS, SCORE, USUAL_HEAD, token_head
from unshard.converters.configs.hf_config import Config, is_tied
from unshard.converters.findings import Findings
from unshard.converters.gather.gatherer import Contents, Tensors
from unshard.converters.gather.to_hf import hf_tensors, link_table_of, missing, part_gaps
from unshard.converters.hf_model import Model
from unshard.converters.passes.completeness import stacks_in

Headed = Sequence[tuple[Contents, Tensors]]
"""The checkpoint, then its base if it has one, each with the head tensors that it gives."""


def assemble(
    sources: Headed, spec: Spec | None, config: Config, head: HeadKind, findings: Findings
) -> Model:
    if spec:
        return _by_spec(sources, spec, config, head, findings)
    return _by_name(sources, config, head, findings)


def _by_spec(
    sources: Headed, spec: Spec, config: Config, head: HeadKind, findings: Findings
) -> Model:
    (own, own_heads), *rest = sources
    if own.layout:
        findings.problems += spec.unmet_needs(config)
    link_table = link_table_of(own, spec, config, head)
    roles = {role: link.hf for role, link in link_table.roles.items()}
    from_own, present = hf_tensors(own, own_heads, link_table, config, findings.problems)
    tensors, from_base = dict(from_own), None
    for base, heads in rest:
        # A run that resized its embedding saves that with the adapters.
        resized = {
            name: tensor
            for name, tensor in (*base.body.items(), (roles.get("lm_head"), heads.get("lm_head")))
            if tensor and name in roles.values() and name in from_own
            if tensor.shape[:1] != from_own[name].shape[:1]
        }
        base.body = {name: tensor for name, tensor in base.body.items() if name not in resized}
        heads = {role: t for role, t in heads.items() if roles.get(role) not in resized}
        theirs = link_table_of(base, spec, config, head)
        from_base, held = hf_tensors(base, heads, theirs, config, findings.problems)
        groups = {name: _group(spec, name, theirs.by_hf.get(name)) for name in from_base}
        tensors = _supplied(own, from_own, from_base, groups, findings) | tensors
        present |= held if own.adapter_only else set()
    for name, role in linking.mtp_copies(spec, config).items():
        original = tensors.get(roles.get(role, "")) or tensors.get(roles.get("embedding", ""))
        if original and role in roles and any(source.layout for source, _ in sources):
            tensors.setdefault(name, original)
    return Model(
        spec=spec,
        config=config,
        head=head,
        tensors=tensors,
        roles=roles,
        own=own,
        link_table=link_table,
        from_own=from_own,
        from_base=from_base,
        present=frozenset(present),
    )


def _group(spec: Spec, name: str, links: Sequence[Link] | None) -> str | None:
    """The part of the model that a run may freeze as a whole, if the tensor is in one."""
    layer = links[0].layer if links else None
    for part in spec.parts:
        if part.hf and f"{name}.".startswith(f"{part.hf}."):
            return part.hf
    for glob in () if links else spec.hf_only:
        if fnmatchcase(name, glob):
            return glob.removesuffix(".*")
    return "the MTP layers" if not links or (layer and layer.stack.endswith(MTP)) else None


def _supplied(
    own: Contents,
    from_own: Tensors,
    from_base: Tensors,
    groups: dict[str, str | None],
    findings: Findings,
) -> Tensors:
    """What the base gives. A gap in a part that the checkpoint has may be a missing shard."""
    if own.adapter_only:
        return from_base
    groups = groups | _bodies(groups, from_own)
    begun = {None, *(groups.get(name) for name in from_own)}
    wanted = (name for name in from_base if name not in from_own)
    frozen = own.catalogue.only_trained
    taken = {name: from_base[name] for name in wanted if frozen or groups[name] not in begun}
    if taken and own.catalogue.doubt:
        findings.problems.append(own.catalogue.doubt)
    elif taken:
        parts = dict.fromkeys(n if groups[n] in begun else groups[n] for n in taken)
        findings.notes.append(
            f"Taken from the base, as the run did not save it: {listing(parts, 4)}."
        )
    return taken


def _bodies(groups: dict[str, str | None], from_own: Tensors) -> dict[str, str]:
    """Runs often freeze a tower but train its projector, so then each of its modules is a part."""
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


def _by_name(sources: Headed, config: Config, head: HeadKind, findings: Findings) -> Model:
    """With no spec, tensors keep their names; where there is a base, its names."""
    (own, own_heads), *rest = sources
    stored = rest[0][0] if rest else own
    roles = _roles(own, stored, head)
    renamed = {}
    if rest and not own.hub.known:
        adapted = (f"{module}.weight" for module in own.factors)
        renamed = _counterparts([*own.body, *adapted], [*stored.body, roles["lm_head"]])

    def named(source: Contents, heads: Tensors) -> Tensors:
        body = {renamed.get(n, n) if source is own else n: t for n, t in source.body.items()}
        bias = roles["lm_head"].removesuffix("weight") + "bias"
        dropped = body.pop(bias, None) if head != "lm" else None
        if dropped and source is own:
            findings.lose(f"The model's {bias} is left out; --head chooses between the heads.")
        return body | {roles[role]: tensor for role, tensor in heads.items()}

    from_own, from_base = named(own, own_heads), named(*rest[0]) if rest else None
    tensors = dict(from_own)
    if from_base is not None:
        if strays := [name for name in own.body if renamed.get(name, name) not in stored.body]:
            findings.problems.append(
                f"the checkpoint holds {listing(strays, 4)}, which the base does not have. "
                "Check that the base is the run's."
            )
        groups = {name: _top_module(name, roles) for name in from_base}
        tensors = _supplied(own, from_own, from_base, groups, findings) | tensors
        if gaps := [n for n in from_base if n not in tensors and n != roles["lm_head"]]:
            findings.problems.append(
                f"the checkpoint lacks {listing(gaps, 4)}, which the base has. That is no whole "
                "part, so a shard may be missing. Check that the checkpoint was copied whole."
            )
    return Model(
        spec=None,
        config=config,
        head=head,
        tensors=tensors,
        roles=roles,
        own=own,
        from_own=from_own,
        from_base=from_base,
        renamed=renamed,
    )


def _roles(own: Contents, stored: Contents, head: HeadKind) -> dict[str, str]:
    language = stored.heads.names.get("lm_head") or USUAL_HEAD
    score = own.heads.names.get("score", "").removesuffix(".weight")
    score = token_head(score, stored.body) if head == "token" else SCORE
    roles = {"lm_head": language, "score": f"{score}.weight", "score_bias": f"{score}.bias"}
    embedding = stored.heads.names.get("embedding")
    return roles | ({"embedding": embedding} if embedding else {})


def _top_module(name: str, roles: dict[str, str]) -> str | None:
    """A module beside the language model that has modules of its own, such as a tower."""
    steps, language = name.split("."), roles.get("embedding", "").split(".")[:-2]
    shared = next((n for n, (a, b) in enumerate(zip(steps, language)) if a != b), len(language))
    inner = steps[shared + 1 : -1]
    if not inner or re.fullmatch(r"\d+", inner[0]) or name in roles.values():
        return None
    return ".".join(steps[: shared + 1])


def _counterparts(names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """For each name that is not known, the only known one that differs by its containers."""

    def core(name: str) -> tuple[str, ...]:
        return tuple(step for step in name.split(".") if step not in CONTAINERS)

    alike = defaultdict(list)
    for name in known:
        alike[core(name)].append(name)
    found = {name: alike[core(name)] for name in names}
    return {name: same[0] for name, same in found.items() if len(same) == 1 and same != [name]}


def gaps(model: Model) -> Iterator[str]:
    """What keeps this from being a whole model."""
    if model.lacks_base:
        yield (
            "the checkpoint holds LoRA adapters but not the weights that they adapt. Give the "
            "base model with --base, or write the adapter alone with `convert --lora adapter`."
        )
    elif model.own.catalogue.frozen and model.from_base is None:
        yield (
            f"the run froze {listing(sorted(model.own.catalogue.frozen), 2)}, and did not save "
            "that. Give the model that it started from with --base."
        )
    elif model.spec and model.link_table:
        yield from part_gaps(model.spec, model.config, model.tensors)
        tied = is_tied(model.config, model.spec)
        absent = [
            link
            for link in model.link_table.links
            if link.hf and link.hf not in model.tensors and not (tied and link.role == "lm_head")
            if link.hf not in model.present or _lacks_source(model, link.megatron)
        ]
        way_out = "Check the config, and that the checkpoint was copied whole."
        if model.own.catalogue.only_trained and model.from_base is None:
            way_out = "If the run froze that and left it out, give its first model with --base."
        elif [link.role for link in absent] == ["lm_head"]:
            way_out = "If the run tied it to the embedding, set tie_word_embeddings to true."
        elif all(_group(model.spec, link.hf, [link]) for link in absent):
            way_out += " If the run froze that part and did not save it, give --base."
        yield from missing(absent, bool(model.own.layout) and model.from_base is None, way_out)
    elif model.from_base is None and _left_frozen_out(model):
        yield (
            "the run left its frozen weights out of the save. Give the model that it started from "
            "with --base."
        )
    elif not model.tensors:
        yield "the checkpoint holds no tensors. Use another save."


def _left_frozen_out(model: Model) -> bool:
    """As far as that shows with no spec to say what a whole model has."""
    catalogue, embedding = model.own.catalogue, model.roles.get("embedding")
    lacks_embedding = embedding is not None and embedding not in model.tensors
    return catalogue.excludes_frozen or (catalogue.only_trained and lacks_embedding)


def _lacks_source(model: Model, name: str) -> bool:
    """Of an HF tensor that is made of several, one may be absent."""
    own = model.own
    return (
        bool(own.layout)
        and name not in own.catalogue.tensors
        and name not in own.body
        and not own.adapter_only
    )
