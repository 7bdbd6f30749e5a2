"""Passing quickly over the records that a pickle repeats.

A checkpoint's pickle is mostly one record over and over, with other numbers and names in it. A
stencil is one such record's opcodes with blanks for those. The next record is then one match of a
regular expression, in place of up to a hundred steps that each make an object.
"""

import pickle as op
import pickletools
import re
from collections.abc import Callable, Iterator, Mapping
from io import BytesIO
from typing import Any, NamedTuple

from unshard.arch import UnshardError
from unshard.converters.files import pickles
from unshard.converters.files.pickles import Data, Global, Memo, Skipped

Match = re.Match[bytes]
WORTH_LEARNING = 96 << 10
"""Bytes of pickle. Fewer are run sooner than their stencils are compiled."""
_LONGEST = 4096
_MOST_STENCILS = 32
_MOST_IN_A_ROW = 1000  # Between two looks at the pickle's limits.

_GETS, _PUTS = ("BINGET", "LONG_BINGET"), ("MEMOIZE", "BINPUT", "LONG_BINPUT")
_TEXTS, _NUMBERS = ("SHORT_BINUNICODE", "BINUNICODE"), ("BININT", "BININT1", "BININT2", "LONG1")
_KNOWN = {
    *(*_GETS, *_PUTS, *_TEXTS, *_NUMBERS, "NONE", "NEWTRUE", "NEWFALSE", "BINPERSID", "MARK"),
    *("EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "REDUCE", "NEWOBJ", "BUILD"),
    *("EMPTY_DICT", "SETITEM", "SETITEMS", "EMPTY_LIST", "APPEND", "APPENDS"),
}
_GET = rb"(h.|j....)"
_COUNT = rb"(K.|M..|J...[\0-\x7f]|\x8a\x05....[\0-\x7f]|\x8a\x06.....[\0-\x7f])"
_HASH = rb"\x8a(?:\x08.{8}|\x07.{7})"


class Stencil(NamedTuple):
    match: Callable[[Data, int], Match | None]
    values: tuple[Any, ...]
    """What the record leaves on the stack. Each number in it is a blank: a group of the match."""
    puts: int
    """How many objects it adds to the memo."""
    texts: tuple[tuple[int, int], ...]
    """The place among those, and the blank, of each string."""


Read = Callable[[Match], Any]
"""Gives what stands for one record in the pickle's value, or `None` to leave the record out."""


class Repeat(NamedTuple):
    """A kind of record that starts with a class or function."""

    last: str
    """The opcode that ends it."""
    reader: Callable[[Stencil, Memo], Read]
    """Raises for a stencil that it cannot use, whose records are then read in full."""
    values: int = 1
    """Two for a key and its value."""
    shares_texts: bool = False
    """Later records refer to its strings, so those go in the memo at once."""
    deepest: int = pickles.MOST_NESTING
    """Deeper in the pickle, such records are read in full."""


def loads(data: Data, repeats: Mapping[str, Repeat], earlier: int = 0) -> Any:
    """As `pickles.loads`. `repeats` is by the name of each record's class or function.

    `earlier` counts the bytes of like pickles that were read before this one.
    """
    if earlier + len(data) < WORTH_LEARNING:
        return pickles.loads(data)
    return pickles.loads(data, {name: _Shortcut(data, repeat) for name, repeat in repeats.items()})


def filled(blank: bytes, memo: Memo) -> Any:
    """The value in a blank."""
    code = blank[0]
    if code in b"hj":
        value = memo[index := int.from_bytes(blank[1:], "little")]
        return value.unpack(index, memo) if type(value) is Skipped else value
    if code in b"KMJ\x8a":
        return int.from_bytes(blank[1 + (code == 0x8A) :], "little")
    return blank[5 if code == 0x58 else 2 :].decode("utf-8", "replace")


class _Shortcut:
    def __init__(self, data: Data, repeat: Repeat) -> None:
        self._data, self._repeat = data, repeat
        self._known: list[tuple[Stencil, Read]] = []
        self._misses = 0

    def __call__(self, start: int, stack: list[Any], depth: int, memo: Memo) -> int:
        """Takes the records from `start` on, and returns where they end."""
        # A miss costs more than the record, so only a few are allowed for each page of bytes.
        if depth > self._repeat.deepest or self._misses > 4 * _MOST_STENCILS + start // _LONGEST:
            return start
        end = self._take(start, stack, memo)
        if end == start:
            self._misses += 1
            if len(self._known) < _MOST_STENCILS and self._learn(start, memo):
                return self._take(start, stack, memo)
        return end

    def _take(self, at: int, stack: list[Any], memo: Memo) -> int:
        data, known, skipped = self._data, self._known, Skipped(self._data, at, len(memo))
        holes, shares_texts = [skipped], self._repeat.shares_texts
        for _ in range(_MOST_IN_A_ROW):
            for stencil, read in known:
                if found := stencil.match(data, at):
                    value = read(found)
                    break
            else:
                break
            if stencil is not known[0][0]:
                known.sort(key=lambda each: each[0] is not stencil)
            if value is not None:
                stack.append(value)
            first = len(memo)
            memo += holes * stencil.puts
            skipped.stop = at = found.end()
            if shares_texts:
                for place, blank in stencil.texts:
                    memo[first + place] = filled(found[blank], memo)
        return at

    def _learn(self, start: int, memo: Memo) -> bool:
        try:
            steps = _steps(bytes(self._data[start : start + _LONGEST]), self._repeat, memo)
            stencil = _stencil(steps, memo)
            self._known.insert(0, (stencil, self._repeat.reader(stencil, memo)))
        except (UnshardError, AttributeError, LookupError, TypeError, ValueError):
            return False
        return True


class _Step(NamedTuple):
    name: str
    raw: bytes
    fixed: bool
    """It is a key or a class, so it is the same in each record."""


def _steps(data: bytes, repeat: Repeat, memo: Memo) -> list[_Step]:
    """The record that `data` starts with, found by following the depth of the stack."""
    steps: list[_Step] = []
    stack: list[int] = []
    marks: list[int] = []
    for code, argument, raw in _opcodes(data):
        fixed = code.name in _GETS and argument < len(memo) and type(memo[argument]) is Global
        steps.append(_Step(code.name, raw, fixed))
        if code.name == "MARK":
            marks.append(len(stack))
        elif code.name not in _PUTS:
            marked = pickletools.markobject in code.stack_before
            first = marks.pop() - (code.name != "TUPLE") if marked else None
            first = len(stack) - len(code.stack_before) if first is None else first
            if first < 0:
                raise ValueError
            for key in stack[first + 1 :: 2] if code.name.startswith("SETITEM") else ():
                steps[key] = steps[key]._replace(fixed=True)
            stack[first:] = [len(steps) - 1]
            if code.name == repeat.last and len(stack) == repeat.values and not marks:
                return steps
    raise ValueError


def _opcodes(data: bytes) -> Iterator[tuple[pickletools.OpcodeInfo, Any, bytes]]:
    stream = BytesIO(data)
    for code, argument, at in pickletools.genops(stream):
        if code.name not in _KNOWN:
            return
        yield code, argument, data[at : stream.tell()]


def _stencil(steps: list[_Step], memo: Memo) -> Stencil:
    pattern, program, texts = [], [], []
    blanks = puts = text = 0
    for name, raw, fixed in steps:
        blank = None if fixed else _blank(name, raw)
        if name in _PUTS:
            pattern.append(re.escape(raw[:1]) + b"." * (len(raw) - 1))
            texts += [(puts, text)] * bool(text)
            puts += 1
        elif blank == _HASH:
            pattern.append(blank)
            program.append(op.NONE)
        elif blank:
            blanks += 1
            pattern.append(blank)
            program.append(op.BININT2 + blanks.to_bytes(2, "little"))
        else:
            pattern.append(re.escape(raw))
            program.append(raw)
        text = blanks if blank and name in _TEXTS else 0
    values = pickles.evaluate(op.MARK + b"".join(program) + op.TUPLE, memo)
    return Stencil(re.compile(b"".join(pattern), re.DOTALL).match, values, puts, tuple(texts))


def _blank(name: str, raw: bytes) -> bytes | None:
    if name in _GETS:
        return _GET
    if name in _NUMBERS:
        if re.fullmatch(_COUNT, raw, re.DOTALL):
            return _COUNT
        if not re.fullmatch(_HASH, raw, re.DOTALL):
            raise ValueError
        return _HASH
    if name not in _TEXTS:
        return None
    width = 4 if name == "BINUNICODE" else 1
    sizes = range(24 if len(raw) < 24 else 256)
    choices = (re.escape(size.to_bytes(width, "little")) + b".{%d}" % size for size in sizes)
    return b"(%s(?:%s))" % (re.escape(raw[:1]), b"|".join(choices))
