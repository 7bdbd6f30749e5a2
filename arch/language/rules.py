"""What a rule is, and the kinds that map one tensor or module whole."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny

from unshard.arch.errors import UnshardError
from unshard.arch.language.data import Data
from unshard.arch.language.expr import Expr
from unshard.arch.language.links import COLUMN, REPLICATED, ROW, Cut, Link, Shape
from unshard.arch.language.scope import ZERO_CENTERED, Scope
from unshard.arch.megatron.modules import cut_of

Parallel = Literal["column", "row", "replicated"]
"""Megatron's words for a module whose outputs are cut over TP ranks, its inputs, or nothing."""

MOST_LINKS = 2_000_000


class Rule(Data):
    """How one Megatron module or tensor appears in an HF model. Subclass it for a new kind."""

    kind: str
    megatron: str
    when: Expr = True

    @abstractmethod
    def links(self, scope: Scope) -> Iterator[Link]:
        """The rule's links, named relative to the layer if the rule belongs to one."""


def _kinds(parent: Any) -> Iterator[type[Rule]]:
    for child in parent.__subclasses__():
        yield child
        yield from _kinds(child)


def _rule(data: Any) -> Any:
    """A rule given as plain data becomes the class that its `kind` names."""
    if not isinstance(data, Mapping):
        return data
    kinds: dict[str, type[Rule]] = {}
    # A plugin's kind outranks a built-in one, which a later release may have added.
    for kind in sorted(_kinds(Rule), key=lambda kind: kind.__module__.startswith("unshard.arch.")):
        if "kind" in kind.__annotations__:
            kinds.setdefault(str(kind.model_fields["kind"].default), kind)
    if (name := str(data.get("kind"))) not in kinds:
        raise ValueError(f"a rule's `kind` is one of {', '.join(sorted(kinds))}; got {name}")
    return kinds[name].model_validate(data)


Rules = tuple[Annotated[SerializeAsAny[Rule], BeforeValidator(_rule)], ...]


def check_count(links: int) -> None:
    """Counts multiply, as of layers and experts, so each can be within its own limit."""
    if links > MOST_LINKS:
        raise UnshardError(f"the config implies over {MOST_LINKS:,} tensors. Correct it.")


def within_limit(links: Iterable[Link]) -> list[Link]:
    found = list(islice(links, MOST_LINKS + 1))
    check_count(len(found))
    return found


def apply(rules: Iterable[Rule], scope: Scope) -> Iterator[Link]:
    """The links of the rules that hold here. Megatron's own modules need not declare a cut."""
    holding = (rule for rule in rules if scope.value(rule.when))
    links = within_limit(link for rule in holding for link in rule.links(scope))
    shapes = {link.megatron: link.megatron_shape for link in links}
    for link in links:
        if link.cut is None and (cut := cut_of(link, shapes)):
            link = link._replace(cut=cut)
        yield link._replace(hf=scope.text(link.hf)) if "{" in link.hf else link


def parameters(columns: Shape, bias: bool) -> list[tuple[str, Shape]]:
    """A linear layer's tensors, each with its shape after the rows."""
    return [("weight", columns), ("bias", ())] if bias else [("weight", columns)]


def _cut(parallel: Parallel | None, shape: Shape) -> Cut | None:
    if parallel == "row":
        return ROW if len(shape) > 1 else REPLICATED
    return parallel and (COLUMN if parallel == "column" else REPLICATED)


class Direct(Rule):
    """One tensor under two names."""

    kind: str = "direct"
    hf: str
    shape: tuple[Expr, ...] = Field(min_length=1)
    keep_dtype: bool = False
    """It is never cast."""
    cut: Parallel | None = None
    transposed: bool = False
    """HF stores it as `[in, out]`."""
    unsqueezed: bool = False
    """HF gives it a first axis of length one."""

    def links(self, scope: Scope) -> Iterator[Link]:
        shape = tuple(map(scope.size, self.shape))
        link = Link.whole(
            self.megatron,
            self.hf,
            shape,
            keep_dtype=self.keep_dtype,
            cut=_cut(self.cut, shape),
            transposed=self.transposed,
        )
        yield link._replace(hf_shape=(1, *link.hf_shape), slot=0) if self.unsqueezed else link


class Unused(Rule):
    """A tensor that Megatron's model has but never reads, and that HF's lacks."""

    kind: str = "unused"
    shape: tuple[Expr, ...] = Field(min_length=1)
    filler: float = 0.0
    """The value that `to-megatron` gives it."""

    def links(self, scope: Scope) -> Iterator[Link]:
        shape = tuple(map(scope.size, self.shape))
        yield Link.whole(self.megatron, "", shape, filler=self.filler, cut=REPLICATED)


class Linear(Rule):
    """A linear module under two names: its weight, and its bias if it has one."""

    kind: str = "linear"
    hf: str
    shape: tuple[Expr, Expr]
    bias: Expr = False
    cut: Parallel | None = None
    transposed: bool = False
    swapped_inputs: Expr = False
    """HF's module takes the two halves of its input in the other order."""

    def links(self, scope: Scope) -> Iterator[Link]:
        rows, width = map(scope.size, self.shape)
        halves = range(width // 2, width), range(width // 2)
        for name, rest in parameters((width,), scope.value(self.bias)):
            yield Link.whole(
                f"{self.megatron}.{name}",
                f"{self.hf}.{name}",
                (rows, *rest),
                cut=_cut(self.cut, (rows, *rest)),
                transposed=self.transposed and bool(rest),
                columns=halves if rest and scope.value(self.swapped_inputs) else (),
            )


class Norm(Rule):
    """A norm's scale and bias. `per_head` norms act on Q or K, so they follow the rotary order."""

    kind: str = "norm"
    hf: str
    width: Expr = "hidden_size"
    per_head: bool = False
    zero_centered: bool = False
    """HF stores the scale minus one."""
    like_others: bool = True
    """The spec's own `zero_centered` holds for it too."""
    bias: Expr = False
    cut: Parallel | None = None

    def links(self, scope: Scope) -> Iterator[Link]:
        shape = (scope.size(self.width),)
        rotary = (scope.size("head_dim"), scope.size("rotary_dim")) if self.per_head else None
        centred = self.like_others and ZERO_CENTERED in scope
        for name, _ in parameters((), scope.value(self.bias)):
            yield Link.whole(
                f"{self.megatron}.{name}",
                f"{self.hf}.{name}",
                shape,
                norm_offset=int(self.zero_centered or centred) if name == "weight" else None,
                rotary=rotary,
                cut=_cut(self.cut or "replicated", shape),
            )


class Embedding(Rule):
    """The token embedding. Megatron pads its vocabulary; HF does not."""

    kind: str = "embedding"
    hf: str

    def links(self, scope: Scope) -> Iterator[Link]:
        shape = scope.size("vocab_size"), scope.size("hidden_size")
        names = f"{self.megatron}.weight", f"{self.hf}.weight"
        yield Link.whole(*names, shape, role="embedding", cut=COLUMN)


class Head(Rule):
    """The output layer: a padded, perhaps tied, language head, or a value or reward head."""

    kind: str = "head"
    hf: str
    score: str = "score"
    token_score: str = ""
    """The value head's module, if that is not the reward head's."""

    def links(self, scope: Scope) -> Iterator[Link]:
        weight, hidden = f"{self.megatron}.weight", scope.size("hidden_size")
        if scope["head"] == "lm":
            shape = scope.size("vocab_size"), hidden
            yield Link.whole(weight, f"{self.hf}.weight", shape, role="lm_head", cut=COLUMN)
            return
        shape = scope.size("num_labels"), hidden
        score = self.token_score if self.token_score and scope["head"] == "token" else self.score
        yield Link.whole(weight, f"{score}.weight", shape, role="score", cut=REPLICATED)
        if scope["head"] == "token":
            names = f"{self.megatron}.bias", f"{score}.bias"
            yield Link.whole(*names, shape[:1], role="score_bias", cut=REPLICATED)
