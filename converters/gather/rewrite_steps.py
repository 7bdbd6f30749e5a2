"""Carry out the steps of a `Rewrite` on lazy tensors. `Rewrite.steps` describes each step."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any

from unshard.arch import Scope, Spec, UnshardError
from unshard.converters.configs.hf_config import Config, language_config
from unshard.converters.findings import about
from unshard.converters.gather.link_table import halves_order
from unshard.converters.tensors.computed import shifted
from unshard.converters.tensors.lazy import LazyTensor, concat, rows, scattered, with_rows, zeros

Steps = Sequence[Sequence[Any]]
Named = Iterator[tuple[str, LazyTensor]]
_MOST_UNSTACKED = 1 << 16


class Stepper:
    """The steps of rewrites, for one model. Shares that are to be joined wait here for the rest."""

    def __init__(self, spec: Spec | None, config: Mapping[str, Any]) -> None:
        self._spec, self._config = spec, dict(config)
        self._shares: dict[str, dict[int, tuple[LazyTensor, Steps]]] = defaultdict(dict)

    @cached_property
    def scope(self) -> Scope:
        """What a step's expressions see: the language model's config, and the configs beside it."""
        around = {name: value for name, value in self._config.items() if name.endswith("_config")}
        if self._spec:
            return self._spec.scope(self._config).at(**around)
        return Scope({**around, **language_config(self._config)}, {})

    def apply(self, old: str, names: Sequence[str], tensor: LazyTensor, steps: Steps) -> Named:
        """Yield the tensors that the steps make of the tensor `old`, each with one of `names`."""
        if steps and steps[0][0] == "join":
            _, _, index, _ = steps[0]
            self._shares[names[0]][index] = tensor, steps
            return
        with about(old):
            yield from self._stepped(names, tensor, steps)

    def joined(self) -> Named:
        """Yield each tensor that is joined from shares, once `apply` has seen every tensor."""
        waiting, self._shares = self._shares, defaultdict(dict)
        for name, shares in waiting.items():
            _, ((_, axis, _, count), *steps) = next(iter(shares.values()))
            with about(name):
                if len(shares) != count:
                    raise UnshardError(f"the checkpoint has {len(shares)} of its {count} parts.")
                whole = concat([shares[index][0] for index in range(count)], axis)
                yield from self._stepped([name], whole, steps)

    def _stepped(self, names: Sequence[str], tensor: LazyTensor, steps: Steps) -> Named:
        if not steps:
            yield names[0], tensor
            return
        step, *rest = steps
        if parts := self._parts(names, tensor, step):
            for name, part in parts:
                yield from self._stepped([name], part, rest)
        else:
            yield from self._stepped(names, self._changed(tensor, step), rest)

    def _parts(
        self, names: Sequence[str], tensor: LazyTensor, step: Sequence[Any]
    ) -> list[tuple[str, LazyTensor]]:
        """Return the results of a step that makes several tensors of one, and else nothing."""
        match step:
            case ["split", axis]:
                size = _share(tensor, axis, len(names))
                parts = [
                    tensor.take(axis, range(n * size, (n + 1) * size)) for n in range(len(names))
                ]
            case ["unbind", axis] if _share(tensor, axis, len(names)) == 1:
                others = (other for other in range(len(tensor.shape)) if other != axis)
                parts = tensor.permuted([axis, *others]).unstack()
            case ["unstack"] if _share(tensor, 0, 1) <= _MOST_UNSTACKED:
                parts = tensor.unstack()
                names = [names[0].replace("*", str(index)) for index in range(len(parts))]
            case ["ungroup", groups, *shares]:
                parts = _ungrouped(tensor, self.scope.size(groups), [*map(self.scope.size, shares)])
            case ["beside", value]:
                blank = zeros(tensor.shape, tensor.dtype)
                parts = [tensor, shifted(names[1], blank, value) if value else blank]
            case _:
                return []
        return list(zip(names, parts, strict=True))

    def _changed(self, tensor: LazyTensor, step: Sequence[Any]) -> LazyTensor:
        """Return the result of a step that changes one tensor."""
        match step:
            case ["swap", first, second] if max(first, second) < len(tensor.shape):
                swapped = {first: second, second: first}
                return tensor.permuted([swapped.get(at, at) for at in range(len(tensor.shape))])
            case ["pair" | "unpair" as kind, axis]:
                length = _share(tensor, axis, 1)
                turns = range(0, length, 2), range(1, length, 2)
                if kind == "pair":
                    return scattered(tensor, turns, length, axis)
                return rows(tensor, turns, axis)
            case ["rotary"]:
                head = self.scope.size("head_dim")
                return rows(tensor, halves_order(_share(tensor, 0, head) * head, head, head))
            case ["pair_qk"]:
                vision, width = self._config.get("vision_config") or {}, _share(tensor, 0, 3)
                head = width // _tower_heads(vision)
                order = [*halves_order(2 * width, head, head), range(2 * width, 3 * width)]
                return scattered(tensor, order, 3 * width)
            case ["pad"]:
                vocabulary = language_config(self._config, self._spec).get("vocab_size") or 0
                return with_rows(tensor, max(_share(tensor, 0, 1), vocabulary))
            case ["pad", length]:
                return with_rows(tensor, max(_share(tensor, 0, 1), self.scope.size(length)))
            case ["flatten"]:
                return tensor.reshaped((prod(tensor.shape),))
            case ["unflatten", *expressions] if len(tensor.shape) == 2:
                sizes = list(map(self.scope.size, expressions))
                return tensor.reshaped((tensor.shape[0], _share(tensor, 1, prod(sizes)), *sizes))
        raise _misfit(tensor)


def _ungrouped(tensor: LazyTensor, groups: int, shares: list[int]) -> list[LazyTensor]:
    """Deal out the rows of each of `groups` groups, in the proportions `shares`."""
    unit = _share(tensor, 0, groups * sum(shares))
    starts = range(0, tensor.shape[0], unit * sum(shares))
    return [
        rows(tensor, [range(start + unit * (end - share), start + unit * end) for start in starts])
        for share, end in zip(shares, accumulate(shares))
    ]


def _share(tensor: LazyTensor, axis: int, count: int) -> int:
    """Return the length of one of `count` equal shares of an axis, or refuse the tensor."""
    if axis >= len(tensor.shape) or not tensor.shape[axis] or tensor.shape[axis] % count:
        raise _misfit(tensor)
    return tensor.shape[axis] // count


def _misfit(tensor: LazyTensor) -> UnshardError:
    return UnshardError(f"it is {list(tensor.shape)}, unlike this class's. Check the config.")


def _tower_heads(config: Config) -> int:
    """Return the number of attention heads in a vision tower's config."""
    fields = {"heads": None, "num_attention_heads": None, **config}
    return Scope(fields, {}, "vision_config").size("heads or num_attention_heads or 16")
