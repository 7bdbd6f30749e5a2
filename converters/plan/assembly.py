"""The checkpoint's tensors, and its base's, as one model under HF's names."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from unshard.arch import Link, Spec
from unshard.arch.language.errors import listing
from unshard.arch.language.spec import HeadKind
from unshard.converters.plan.body import disk_name, hf_tensors, missing
from unshard.converters.plan.config import Config
from unshard.converters.plan.contents import Contents
from unshard.converters.plan.promises import mtp_copies
from unshard.converters.plan.request import Request
from unshard.converters.plan.routes import Routes
from unshard.converters.problems import Problems
from unshard.converters.tensors import LazyTensor

Tensors = dict[str, LazyTensor]
# transformers adds, drops and moves these steps between a name on disk and in memory.
_CONTAINERS = "model", "language_model", "vision_model", "transformer"


@dataclass(kw_only=True)
class Assembly:
    own: Contents
    spec: Spec | None = None
    routes: Routes | None = None
    names: dict[str, str]
    """The HF names of the embedding and the heads, by role."""
    from_own: Tensors = field(default_factory=dict)
    from_base: Tensors | None = None
    tensors: Tensors = field(default_factory=dict)
    """The checkpoint's own, and the base's for the rest."""
    shifts: dict[str, int] = field(default_factory=dict)
    present: set[str] = field(default_factory=set)
    """The names that the sources hold, including those of tensors that were found faulty."""
    renamed: dict[str, str] = field(default_factory=dict)
    """Without a spec: the checkpoint's names that the base has in another form."""

    @property
    def lacks_base(self) -> bool:
        return self.own.adapter_only and self.from_base is None

    def link(self, name: str) -> Link | None:
        links = self.routes.by_hf.get(name) if self.routes else None
        return links[0] if links else None

    def on_disk(self, name: str) -> str:
        """The output's name for what transformers holds under `name`."""
        return disk_name(name, self.spec) if self.spec else self.renamed.get(name, name)

    def in_memory(self, name: str) -> str:
        """The reverse of `on_disk`."""
        for stored, loaded in self.spec.loaded_names.items() if self.spec else ():
            if name.endswith(f".{stored}"):
                return name.removesuffix(stored) + loaded
        return next((own for own, base in self.renamed.items() if base == name), name)

    def gaps(self, tied: bool | None) -> list[str]:
        """What keeps this from being a whole model."""
        if self.lacks_base:
            return [
                "the checkpoint holds LoRA adapters but not the weights that they adapt. Give the "
                "base model with --base, or write the adapter alone with `convert --lora adapter`."
            ]
        if not self.routes:
            return [] if self.tensors else ["the checkpoint holds no tensors. Use another save."]
        absent = [
            link
            for link in self.routes.links
            if link.hf not in self.tensors
            and not {link.megatron, link.hf} & self.present
            and not (tied and link.role == "lm_head")
        ]
        way_out = "Check the config, and that the checkpoint was copied whole."
        if [link.role for link in absent] == ["lm_head"]:
            way_out = "If the run tied it to the embedding, set tie_word_embeddings to true."
        return list(missing(absent, self.own.megatron and self.from_base is None, way_out))


def assemble(
    sources: Sequence[Contents], request: Request, head: HeadKind, problems: Problems
) -> Assembly:
    """`sources` are the checkpoint, then its base if it has one."""
    own, base = sources[0], next(iter(sources[1:]), None)
    if request.spec:
        model = _by_spec(own, base, request.spec, request.config, head, problems)
    else:
        model = _by_name(own, base, head, problems)
    model.tensors = (model.from_base or {}) | model.from_own
    return model


def _by_spec(
    own: Contents,
    base: Contents | None,
    spec: Spec,
    config: Config,
    head: HeadKind,
    problems: Problems,
) -> Assembly:
    if own.megatron:
        problems += spec.unmet_needs(config)
    links = spec.links(config | {"num_labels": len(config.get("id2label") or ())}, head)
    routes = Routes(links, own.settings)
    names = {role: link.hf for role, link in routes.roles.items()}
    model = Assembly(own=own, spec=spec, routes=routes, names=names)
    copies = mtp_copies(config, spec)

    def convert(source: Contents, routes: Routes, outgrown: Collection[str] = ()) -> Tensors:
        body = {n: t for n, t in source.body.items() if n not in copies and n not in outgrown}
        made, present = hf_tensors(body, source.heads, source.megatron, spec, routes, problems)
        model.present |= present
        for name in made if source.megatron else ():
            if name not in model.from_own and (shift := routes.shift(routes.by_hf[name][0])):
                model.shifts[name] = shift
        for name, role in copies.items():
            original = made.get(names.get(role, "")) or made.get(names.get("embedding", ""))
            if name in source.body:
                made[name] = source.body[name]
            elif source.megatron and original and role in names:
                made[name] = original
        return made

    model.from_own = convert(own, routes)
    if base:
        # A run that added tokens saves its larger embedding with the adapters.
        outgrown = [
            name
            for name in names.values()
            if name in model.from_own
            and name in base.body
            and base.body[name].shape[:1] < model.from_own[name].shape[:1]
        ]
        model.from_base = convert(base, Routes(links, base.settings), outgrown)
    return model


def _by_name(own: Contents, base: Contents | None, head: HeadKind, problems: Problems) -> Assembly:
    """With no spec, tensors keep their names; where there is a base, its names."""
    stored = base or own
    language, score = stored.head_module or own.head_module or "lm_head", own.score_module
    if not score or head == "sequence":
        # transformers' older classes, whose body is not `model`, have this other name for it.
        old = not any(name.startswith(("model.", "language_model.")) for name in stored.body)
        score = "classifier" if head == "token" and old and stored.body else "score"
    names = {
        "lm_head": f"{language}.weight",
        "score": f"{score}.weight",
        "score_bias": f"{score}.bias",
    }
    if embedding := stored.embedding:
        names["embedding"] = embedding
    model = Assembly(own=own, names=names)

    def named(source: Contents) -> Tensors:
        body = {model.on_disk(n) if source is own else n: t for n, t in source.body.items()}
        if head != "lm":
            body.pop(f"{language}.bias", None)
        return body | {names[role]: tensor for role, tensor in source.heads.items()}

    if base:
        adapted = (f"{module}.weight" for module in own.factors)
        model.renamed = _counterparts([*own.body, *adapted], [*base.body, names["lm_head"]])
        model.from_base = named(base)
        if strays := [name for name in own.body if model.on_disk(name) not in base.body]:
            problems.append(
                f"the checkpoint holds {listing(strays, 4)}, which the base does not have. "
                "Check that the base is the run's."
            )
    model.from_own = named(own)
    return model


def _counterparts(names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """For each name that is not known, the only known one that differs by its containers."""

    def core(name: str) -> tuple[str, ...]:
        return tuple(step for step in name.split(".") if step not in _CONTAINERS)

    alike = defaultdict(list)
    for name in known:
        alike[core(name)].append(name)
    found = {name: alike[core(name)] for name in names}
    return {name: same[0] for name, same in found.items() if len(same) == 1 and same != [name]}
