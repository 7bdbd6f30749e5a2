"""The base class of rules, and the rules that map one whole tensor or module."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny

from unshard.arch.errors import UnshardError
from unshard.arch.language.data import Data
from unshard.arch.language.expr import Expr
from unshard.arch.language.links import COLUMN, REPLICATED, ROW, Cut, Link, Shape
from unshard.arch.language.scope import Scope
from unshard.arch.megatron.modules import cut_of

Parallel = Literal["column", "row", "replicated"]
"""How TP ranks share a module: by its outputs, by its inputs, or as whole copies."""

MOST_LINKS = 350_000


class Rule(Data):
    """A description of how one Megatron module or tensor appears in a Hugging Face model.

    To add a kind of rule, subclass this class, give `kind` a default, and implement `links`:

    >>> class Scalar(Rule):
    ...     kind: str = "scalar"
    ...
    ...     def links(self, scope):
    ...         yield Link.whole(self.megatron, "scale", (1,))
    >>> [link.hf for link in Scalar(megatron="alpha").links(Scope({}, {}))]
    ['scale']
    """

    kind: str
    """The name by which a spec file chooses this class."""
    megatron: str
    """The module or tensor in Megatron's model."""
    when: Expr = True
    """The rule applies only where this condition is true."""

    @abstractmethod
    def links(self, scope: Scope) -> Iterator[Link]:
        """Yield the rule's links. In a layer, their names are relative to the layer."""


_withdrawn: set[type[Rule]] = set()


def _kinds(parent: Any) -> Iterator[type[Rule]]:
    for child in parent.__subclasses__():
        if child not in _withdrawn:
            yield child
        yield from _kinds(child)


@contextmanager
def kinds_on_trial() -> Iterator[None]:
    """Withdraw the kinds of rule that the block defines, if the block raises an error.

    A plugin that fails to load must change nothing, and it may have defined a class by then.
    """
    before = set(_kinds(Rule))
    try:
        yield
    except BaseException:
        new = set(_kinds(Rule)) - before
        _withdrawn.update(kind for kind in new if not kind.__module__.startswith("unshard.arch."))
        raise


def _rule(data: Any) -> Any:
    """Turn a rule that is given as a dict into the class that its `kind` names."""
    if not isinstance(data, Mapping):
        return data
    kinds: dict[str, type[Rule]] = {}
    # A plugin's kind wins over a built-in kind, because a later release may add the same name.
    for kind in sorted(_kinds(Rule), key=lambda kind: kind.__module__.startswith("unshard.arch.")):
        if "kind" in kind.__annotations__:
            kinds.setdefault(str(kind.model_fields["kind"].default), kind)
    if (name := str(data.get("kind"))) not in kinds:
        raise ValueError(f"a rule's `kind` is one of {', '.join(sorted(kinds))}; got {name}")
    return kinds[name].model_validate(data)


Rules = tuple[Annotated[SerializeAsAny[Rule], BeforeValidator(_rule)], ...]


def check_count(links: int) -> None:
    """Refuse a model with too many links.

    The counts of layers and experts have their own limits, but their product can still be huge.
    """
    if links > MOST_LINKS:
        raise UnshardError(f"the config implies over {MOST_LINKS:,} tensors. Correct the config.")


def within_limit(links: Iterable[Link]) -> list[Link]:
    """Collect links into a list, and refuse as soon as there are too many."""
    found = list(islice(links, MOST_LINKS + 1))
    check_count(len(found))
    return found


def apply(rules: Iterable[Rule], scope: Scope) -> Iterator[Link]:
    """Yield the links of the rules whose condition is true in this scope.

    A link of one of Megatron's own modules is given that module's cut, if it declares none.
    """
    holding = (rule for rule in rules if scope.value(rule.when))
    links = within_limit(link for rule in holding for link in rule.links(scope))
    shapes = {link.megatron: link.megatron_shape for link in links}
    for link in links:
        if link.cut is None and (cut := cut_of(link, shapes)):
            link = link._replace(cut=cut)
        yield link._replace(hf=scope.text(link.hf)) if "{" in link.hf else link


def parameters(columns: Shape, bias: bool) -> list[tuple[str, Shape]]:
    """Return the names of a linear layer's tensors, each with its shape after the first axis."""
    return [("weight", columns), ("bias", ())] if bias else [("weight", columns)]


def cut_for(parallel: Parallel | None, shape: Shape) -> Cut | None:
    """Return the cut of a tensor of this shape in a module that is parallel in this way."""
    if parallel == "row":
        return ROW if len(shape) > 1 else REPLICATED
    return parallel and (COLUMN if parallel == "column" else REPLICATED)


class Direct(Rule):
    """Map one tensor, unchanged, between its two names.

    >>> rule = Direct(megatron="mlp.router.expert_bias", hf="mlp.gate.bias", shape=("num_experts",))
    """

    kind: str = "direct"
    hf: str
    """The tensor's Hugging Face name."""
    shape: tuple[Expr, ...] = Field(min_length=1)
    """The tensor's shape in Megatron."""
    keep_dtype: bool = False
    """The tensor is never cast."""
    model_dtype: bool = False
    """Megatron keeps the tensor in fp32, and Hugging Face stores it in the model's dtype."""
    cut: Parallel | None = None
    """How TP ranks share the tensor. Megatron's own modules need not say."""
    transposed: bool = False
    """Hugging Face stores the matrix as `[in, out]`."""
    unsqueezed: bool = False
    """Hugging Face adds a first axis of length one."""
    padded_to: Expr = 0
    """Hugging Face appends zeros to the vector, up to this length or the source model's length."""

    def links(self, scope: Scope) -> Iterator[Link]:
        shape = tuple(map(scope.size, self.shape))
        link = Link.whole(
            self.megatron,
            self.hf,
            shape,
            keep_dtype=self.keep_dtype,
            model_dtype=self.model_dtype,
            cut=cut_for(self.cut, shape),
            transposed=self.transposed,
        )
        if length := scope.value(self.padded_to):
            link = link._replace(hf_shape=(max(length, shape[0]), *shape[1:]), padded=True)
        yield link._replace(hf_shape=(1, *link.hf_shape), slot=0) if self.unsqueezed else link


class Unused(Rule):
    """Declare a tensor that Megatron's model has but never reads, and that Hugging Face lacks.

    >>> rule = Unused(megatron="self_attention.k_layernorm.weight", shape=("head_dim",), filler=1.0)
    """

    kind: str = "unused"
    shape: tuple[Expr, ...] = Field(min_length=1)
    """The tensor's shape."""
    filler: float = 0.0
    """The value that `to-megatron` fills the tensor with."""

    def links(self, scope: Scope) -> Iterator[Link]:
        shape = tuple(map(scope.size, self.shape))
        yield Link.whole(self.megatron, "", shape, filler=self.filler, cut=REPLICATED)


class Linear(Rule):
    """Map a linear module: its weight, and its bias if it has one.

    >>> shape = "hidden_size", "intermediate_size"
    >>> rule = Linear(megatron="mlp.linear_fc2", hf="mlp.down_proj", shape=shape)
    """

    kind: str = "linear"
    hf: str
    """The Hugging Face module."""
    shape: tuple[Expr, Expr]
    """The weight's `[out, in]` shape."""
    bias: Expr = False
    """Whether the module has a bias."""
    cut: Parallel | None = None
    """How TP ranks share the module. Megatron's own modules need not say."""
    transposed: bool = False
    """Hugging Face stores the weight as `[in, out]`."""
    swapped_inputs: Expr = False
    """The Hugging Face module takes the two halves of its input in the other order."""

    def links(self, scope: Scope) -> Iterator[Link]:
        rows, width = map(scope.size, self.shape)
        halves = range(width // 2, width), range(width // 2)
        for name, rest in parameters((width,), scope.value(self.bias)):
            yield Link.whole(
                f"{self.megatron}.{name}",
                f"{self.hf}.{name}",
                (rows, *rest),
                cut=cut_for(self.cut, (rows, *rest)),
                transposed=self.transposed and bool(rest),
                columns=halves if rest and scope.value(self.swapped_inputs) else (),
            )


class Norm(Rule):
    """Map a norm: its scale, and its bias if it has one.

    One is added to or taken from the scale if only one side stores it zero-centred.

    >>> rule = Norm(megatron="pre_mlp_layernorm", hf="post_attention_layernorm")
    """

    kind: str = "norm"
    hf: str
    """The Hugging Face module."""
    width: Expr = "hidden_size"
    """The length of the scale."""
    per_head: bool = False
    """The norm acts on one head of Q or K, so its channels follow the rotary order."""
    zero_centered: bool = False
    """Hugging Face stores this scale minus one."""
    like_others: bool = True
    """The spec's `zero_centered` applies to this norm too."""
    bias: Expr = False
    """Whether the norm has a bias."""
    cut: Parallel | None = None
    """How TP ranks share the norm. By default each has a copy."""

    def links(self, scope: Scope) -> Iterator[Link]:
        shape = (scope.size(self.width),)
        rotary = (scope.size("head_dim"), scope.size("rotary_dim")) if self.per_head else None
        centred = self.like_others and scope.zero_centered
        for name, _ in parameters((), scope.value(self.bias)):
            yield Link.whole(
                f"{self.megatron}.{name}",
                f"{self.hf}.{name}",
                shape,
                norm_offset=int(self.zero_centered or centred) if name == "weight" else None,
                rotary=rotary,
                cut=cut_for(self.cut or "replicated", shape),
            )


class Embedding(Rule):
    """Map the token embedding, whose vocabulary Megatron pads and Hugging Face does not.

    >>> rule = Embedding(megatron="embedding.word_embeddings", hf="model.embed_tokens")
    """

    kind: str = "embedding"
    hf: str
    """The Hugging Face module."""

    def links(self, scope: Scope) -> Iterator[Link]:
        shape = scope.size("vocab_size"), scope.size("hidden_size")
        names = f"{self.megatron}.weight", f"{self.hf}.weight"
        yield Link.whole(*names, shape, role="embedding", cut=COLUMN)


class Head(Rule):
    """Map the output layer, which is a language head, a value head or a reward head.

    A language head is padded like the embedding, and may be tied to the embedding.

    >>> rule = Head(megatron="output_layer", hf="lm_head")
    """

    kind: str = "head"
    hf: str
    """The Hugging Face module of the language head."""
    score: str = "score"
    """The module of the reward head."""
    token_score: str = ""
    """The module of the value head, if that differs from `score`."""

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
