"""Patterns that turn a stored name into the Hub's, with no need for a spec."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

_GROUP = re.compile(r"\\1([+-]\d+)?")
_compiled = lru_cache(maxsize=1024)(re.compile)


class Rewrite(NamedTuple):
    """A rule that replaces `pattern` in a name by each of `names`, which may use `\\1`."""

    pattern: str
    names: Sequence[str]
    """If this is empty, the Hub's model has no place for the tensor."""
    steps: Sequence[Sequence[Any]] = ()
    """What happens to the tensor. Each step is a list of a word and its arguments:

    - `split AXIS` gives each name an equal share of an axis, and `unbind AXIS` one index of it.
    - `unstack` gives each index of the first axis to the `*` in a name.
    - `ungroup GROUPS SHARE...` cuts the rows into groups, and gives each name its share of each.
    - `join AXIS INDEX COUNT` makes the tensor one of the shares that are joined under one name.
    - `swap AXIS AXIS` transposes. `pair AXIS` interleaves two halves; `unpair AXIS` undoes that.
    - `rotary` unpairs the rows of each attention head.
    - `pair_qk` interleaves the halves of each head of Q and K, in a vision tower's QKV matrix.
    - `pad [LENGTH]` appends rows of zeros, by default up to the config's `vocab_size`.
    - `flatten` makes a vector. `unflatten SIZE...` cuts a matrix's columns into further axes.
    - `beside VALUE` keeps the tensor for the first name, and fills a second one with a constant.
    - `unknown` is something that unshard cannot do.

    Groups, shares, lengths and sizes are expressions over the config.
    """
    within: Sequence[str] = ("",)
    """The rule applies to the rest of a name, after the first of these prefixes that it has."""

    def apply(self, name: str, once: bool = False) -> list[str] | None:
        """Return the new names, or `None` if the rule does not apply.

        With `once`, the rule skips its own results. Otherwise `conv` to `q_conv` would apply again.
        """
        start = next((start for start in self.within if name.startswith(start)), None)
        rest = name.removeprefix(start or "")
        if start is None or not (found := _compiled(self.pattern).search(rest)):
            return None
        texts = [_filled(new, found) for new in self.names]
        if once and any(_is_there_already(text, found) for text in texts):
            return None
        return [start + rest[: found.start()] + text + rest[found.end() :] for text in texts]


def _is_there_already(replacement: str, found: re.Match[str]) -> bool:
    """Return whether a match is only a part of the text that would replace it."""
    size = len(replacement)
    around = found.string[max(found.end() - size, 0) : found.start() + size]
    return size > len(found[0]) and replacement in around


def _filled(name: str, found: re.Match[str]) -> str:
    """Replace `\\1` by the matched group, and `\\1+1` or `\\1-1` by a neighbouring number."""
    return _GROUP.sub(lambda use: str(int(found[1]) + int(use[1])) if use[1] else found[1], name)


class Rewrites(NamedTuple):
    """The rules between a class's names in memory and on the Hub."""

    reshapes: Sequence[Rewrite] = ()
    """The rules that change a tensor. The first one that applies is used."""
    renames: Sequence[Rewrite] = ()
    """The rules that change only a name. All are applied in turn, after the reshaping."""
    to_stored: Sequence[Rewrite] = ()
    """The reverse of `renames`."""


def renamed(name: str, renames: Sequence[Rewrite], once: bool = False) -> str:
    """Return a name after each of the renames in turn."""
    for rename in renames:
        (name,) = rename.apply(name, once) or (name,)
    return name
