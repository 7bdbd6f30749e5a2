"""Making the plan of one conversion, and proving it before a byte is written."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from unshard.arch import Spec, UnshardError
from unshard.arch.language.spec import HeadKind
from unshard.converters.catalogue import Catalogue, Replica
from unshard.converters.dtypes import DType
from unshard.converters.plan import config as configs
from unshard.converters.plan.body import hf_tensors, missing
from unshard.converters.plan.contents import Contents, sort_contents
from unshard.converters.plan.heads import choose_head, head_of_class, head_tensors
from unshard.converters.plan.lora import Adapter, find_adapters
from unshard.converters.plan.lora_settings import LoraSettings
from unshard.converters.plan.peft_export import peft_part
from unshard.converters.plan.plan import LoraMode, Output, Part, Plan, Update
from unshard.converters.plan.promises import correct_promises, mtp_copies
from unshard.converters.plan.routes import Routes
from unshard.converters.problems import Problems
from unshard.converters.sources.settings import TIED
from unshard.converters.tensors import LazyTensor

_PLAIN_HEADS = {"lm_head": "lm_head.weight", "score": "score.weight", "score_bias": "score.bias"}


@dataclass(frozen=True)
class Weights:
    """A catalogue, and the settings of the run that made it."""

    catalogue: Catalogue
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Request:
    spec: Spec | None
    """Without one, tensors keep their names and nothing proves that they are complete."""
    config: configs.Config
    dtype: DType | None = None
    head: HeadKind | None = None
    lora: LoraMode = "merge"
    lora_settings: LoraSettings = field(default_factory=LoraSettings)
    base_name: str | None = None
    untie: bool = False
    """The head is known to differ from the embedding, whatever the config says."""


def make_plan(own: Weights, base: Weights | None, request: Request) -> Plan:
    return _Planner(own, base, request).run()


class _Planner:
    def __init__(self, own: Weights, base: Weights | None, request: Request) -> None:
        self.request, self.spec = request, request.spec
        self.config = deepcopy(request.config)
        self.problems = Problems()
        self.own, self.settings = sort_contents(own.catalogue, self.config), own.settings
        self.base = sort_contents(base.catalogue, self.config) if base else None
        self.base_settings = base.settings if base else {}
        self.heads = dict(self.own.heads)
        if self.base and not self.heads.keys() & {"score", "reward"}:
            self.heads = self.base.heads | self.heads
        task = request.lora_settings.fields.get("task_type")
        self.plan = Plan(head=choose_head(self.heads, request.head, self.config, task))
        self.shifts: dict[str, int] = {}

    def run(self) -> Plan:
        plan, request, adapters = self.plan, self.request, []
        self.heads = head_tensors(self.heads, plan)
        self._settle_config()
        own, present = self._tensors(self.own, self.routes)
        tensors = own
        if self.base:
            routes = self.routes and Routes(self.routes.links, self.base_settings)
            tensors = self._tensors(self.base, routes, known=own)[0] | own
        if self.own.factors and request.lora != "base":
            with self.problems.noted():
                adapters = self._adapters(tensors)
        plan.adapters = len(adapters)
        if request.lora in ("adapter", "beside") and adapters:
            with self.problems.noted():
                plan.adapter = self._adapter_part(adapters, own)
        if request.lora != "adapter":
            merged = adapters if request.lora == "merge" else []
            self._tie(tensors, own, merged)
            self._prove_complete(tensors, present)
            plan.model = self._model_part(tensors, merged)
        self.problems.refuse()
        if self.own.factors:
            kept = {"merge": "the adapters are merged in", "adapter": "it holds only the adapter"}
            plan.losses += [kept[request.lora]] if request.lora in kept else []
        return plan

    def _settle_config(self) -> None:
        stated = head_of_class(next(iter(self.config.get("architectures") or ()), ""))
        headless = self.spec and not self.heads and self.request.lora != "adapter"
        if headless and stated in ("token", "sequence") and not self.request.head:
            self.problems.append(
                f"the config is for {stated} classification, but the checkpoint has no value "
                "head. Give the critic's checkpoint, or `--head lm` for the language model."
            )
        labels = self.heads["score"].shape[0] if "score" in self.heads else 0
        configs.set_head(self.config, self.spec, self.plan.head, labels)
        if self.plan.head == "sequence" and self.config.get("pad_token_id") is None:
            self.plan.notes.append("The config has no pad_token_id; set one to score in batches.")
        sources = [self.own, *([self.base] if self.base else [])]
        self.plan.notes += correct_promises(self.config, self.spec, sources)

    @cached_property
    def routes(self) -> Routes | None:
        if self.spec is None:
            return None
        if self.own.megatron:
            self.problems += self.spec.unmet_needs(self.config)
        labels = {"num_labels": len(self.config.get("id2label") or ())}
        return Routes(self.spec.links(self.config | labels, self.plan.head), self.settings)

    def _name(self, role: str) -> str | None:
        if self.routes:
            return self.routes.roles[role].hf if role in self.routes.roles else None
        if role == "embedding":
            return self.own.embedding or (self.base and self.base.embedding) or None
        return _PLAIN_HEADS[role]

    def _tensors(
        self, contents: Contents, routes: Routes | None, known: Mapping[str, Any] | None = None
    ) -> tuple[dict[str, LazyTensor], set[str]]:
        """One source's tensors under HF's names, and the names that it has them under."""
        from_base = (
            set(self.base.heads.values()) - set(self.own.heads.values()) if self.base else ()
        )
        heads = {r: t for r, t in self.heads.items() if (t in from_base) == (contents is self.base)}
        if not (self.spec and routes):
            tensors = contents.body | {_PLAIN_HEADS[role]: t for role, t in heads.items()}
            return tensors, set(tensors)
        copies = mtp_copies(self.config, self.spec)
        body = {name: tensor for name, tensor in contents.body.items() if name not in copies}
        made, present = hf_tensors(body, heads, contents.megatron, self.spec, routes, self.problems)
        for name in made if contents.megatron else ():
            if name not in (known or ()) and (shift := routes.shift(routes.by_hf[name][0])):
                self.shifts[name] = shift
        for name, role in copies.items():
            source = self._name(role) if self._name(role) in made else self._name("embedding")
            if name in contents.body:
                made[name] = contents.body[name]
            elif contents.megatron and source in made and self._name(role):
                made[name] = made[source]
        return made, present

    def _adapters(self, tensors: Mapping[str, LazyTensor]) -> list[Adapter]:
        settings = self.request.lora_settings
        own_base = self.request.lora != "adapter" and self.base is None
        settings.refuse_variants(original_base=not own_base)
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        if self.routes:
            shapes = {link.hf: link.hf_shape for link in self.routes.links}
        elif embedding := self._name("embedding"):
            shapes.setdefault(_PLAIN_HEADS["lm_head"], shapes[embedding])
        if not self.routes and self._adapter_only and self.base is None:
            shapes = {}
        return find_adapters(self.own, self.spec, self.routes, shapes, settings)

    @cached_property
    def _adapter_only(self) -> bool:
        modules = [module for module in self.own.factors if "layers." in module] or self.own.factors
        return any(f"{module}.weight" not in self.own.body for module in modules)

    def _adapter_part(self, adapters: list[Adapter], own: Mapping[str, LazyTensor]) -> Part:
        whole = self.own.saved | {self._name("score"), self._name("score_bias")}
        adapted = {adapter.name for adapter in adapters}
        trained = {
            name: tensor
            for name, tensor in own.items()
            if name in whole or (self._adapter_only and name not in adapted)
        }
        if trained.keys() & self.shifts:
            raise UnshardError("the run trained zero-centred norms too. Use --lora merge.")
        request = self.request
        part = peft_part(
            adapters, trained, request.lora_settings, self.plan.head, request.base_name
        )
        return replace(part, outputs=[self._cast(output) for output in part.outputs])

    def _tie(
        self, tensors: dict[str, LazyTensor], own: Mapping[str, LazyTensor], merged: list[Adapter]
    ) -> None:
        """Leaves a tied head out, and writes one that has come apart from its embedding."""
        embedding, head = self._name("embedding"), self._name("lm_head")
        if self.plan.head != "lm" or head is None or embedding not in tensors:
            return
        tied = configs.is_tied(self.config, self.spec)
        if tied is False:
            if self.settings.get(TIED):
                tensors.setdefault(head, tensors[embedding])
            return
        if tied is None and (
            head not in tensors or tensors[head].shape != tensors[embedding].shape
        ):
            return
        adapted = {adapter.name for adapter in merged}
        if not self.request.lora_settings.fields.get("ensure_weight_tying"):
            if self.base and not self.own.megatron and embedding in own and not self.base.megatron:
                # PEFT trains its own copy of the embedding; the head keeps the base's.
                tensors.setdefault(head, self.base.body.get(embedding, tensors[embedding]))
        elif head not in adapted:
            adapted.discard(embedding)
        if self.request.untie or adapted & {embedding, head}:
            tensors.setdefault(head, tensors[embedding])
            configs.set_tied(self.config, False)
            self.plan.notes += [
                "The config ties the head to the embedding, but they have drifted apart: both are "
                "written, and tie_word_embeddings is now false."
            ] * bool(tied)
            return
        configs.set_tied(self.config, True)
        if (copy := tensors.pop(head, None)) and copy != tensors[embedding]:
            self.plan.tied_copy = Replica(head, tensors[embedding], copy)

    def _prove_complete(self, tensors: Mapping[str, LazyTensor], present: set[str]) -> None:
        if self.own.factors and self._adapter_only and self.base is None:
            self.problems.append(
                "the checkpoint holds LoRA adapters but not the weights that they adapt. Give the "
                "base model with --base, or write the adapter alone with `--lora adapter`."
            )
        elif self.routes:
            tied, megatron = configs.is_tied(self.config, self.spec), self.own.megatron
            absent = [
                link
                for link in self.routes.links
                if link.hf not in tensors
                and (link.megatron if megatron else link.hf) not in present
                and not (tied and link.role == "lm_head")
            ]
            way_out = "Check the config, and that the checkpoint was copied whole."
            if [link.role for link in absent] == ["lm_head"]:
                way_out = "If the run tied it to the embedding, set tie_word_embeddings to true."
            self.problems += missing(absent, megatron and not self.base, way_out)
        elif not tensors:
            self.problems.append("the checkpoint holds no tensors. Use another save.")

    def _model_part(self, tensors: Mapping[str, LazyTensor], merged: list[Adapter]) -> Part:
        updates: dict[str, list[Update]] = defaultdict(list)
        for adapter in merged:
            updates[adapter.name].append(adapter.update(self.request.lora_settings))
            if adapter.name in tensors and not tensors[adapter.name].dtype.castable:
                self.problems.append(f"{adapter.name} is quantised. Give an unquantised base.")
        outputs = [
            self._cast(Output(n, t, t.dtype, self.shifts.get(n, 0), tuple(updates.get(n, ()))))
            for n, t in sorted(tensors.items(), key=lambda item: self._order(item[0]))
        ]
        if self.shifts:
            self.plan.notes.append("The run's norms were zero-centred; their scales are written.")
            self.plan.losses.append("the zero-centred norms are rounded")
        if any(not output.dtype.holds(output.tensor.dtype) for output in outputs):
            self.plan.losses.append(f"it is cast to {self.request.dtype}")
        sizes: Counter[DType] = Counter()
        for output in outputs:
            sizes[output.dtype] += output.nbytes // output.dtype.size * output.dtype.castable
        main = max(+sizes, key=sizes.__getitem__, default=None)
        configs.finish(self.config, self.spec, main)
        return Part(outputs=outputs, config=self.config)

    def _cast(self, output: Output) -> Output:
        if not self.request.dtype or not output.dtype.castable:
            return output
        links = self.routes.by_hf.get(output.name) if self.routes else None
        # Routers choose experts by tiny differences in this bias, in any family that has it.
        keeps = links[0].keep_dtype if links else output.name.endswith("e_score_correction_bias")
        return output if keeps else replace(output, dtype=self.request.dtype)

    def _order(self, name: str) -> tuple[bool, str]:
        """Layer by layer, and the head last, so that the two largest tensors are far apart."""
        return name == self._name("lm_head"), re.sub(r"\d+", lambda n: n[0].zfill(6), name)
