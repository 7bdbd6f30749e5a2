"""Read the records that a pickle repeats, with one regular expression for each kind.

A checkpoint's pickle is mostly one record over and over, with other numbers and names in it. A
template is one such record's opcodes, with blanks for the numbers and names. Each further record
then costs one match, in place of up to a hundred steps that each make an object.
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
"""A pickle of fewer bytes than this is run in less time than its templates take to compile."""
_LONGEST = 4096
_MOST_TEMPLATES = 32
_MOST_IN_A_ROW = 1000  # The pickle's limits are checked after this many records.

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


class Template(NamedTuple):
    """One record's opcodes, compiled into a regular expression with a group for each blank."""

    match: Callable[[Data, int], Match | None]
    values: tuple[Any, ...]
    """What the record leaves on the stack. Each number names a blank: a group of the match."""
    puts: int
    """How many objects the record adds to the memo."""
    texts: tuple[tuple[int, int], ...]
    """For each string, its place among those objects and its blank."""


Read = Callable[[Match], Any]
"""Returns what stands for one record in the pickle's value, or `None` to leave the record out."""


class Repeat(NamedTuple):
    """A kind of record that a pickle repeats, and that starts with a class or function."""

    last: str
    """The opcode that ends the record."""
    reader: Callable[[Template, Memo], Read]
    """Makes a template's reader. If it raises, that template's records are read in full."""
    values: int = 1
    """How many values the record leaves on the stack: two for a key and its value."""
    shares_texts: bool = False
    """Whether later records refer to this record's strings, which then go in the memo at once."""
    deepest: int = pickles.MOST_NESTING
    """Records under more open marks than this are read in full."""


def loads(data: Data, repeats: Mapping[str, Repeat], earlier: int = 0) -> Any:
    """Load a pickle as `pickles.loads` does, with templates for the records in `repeats`.

    `repeats` is keyed by the name of each record's class or function. `earlier` counts the bytes of
    similar pickles that were read before this one.
    """
    if earlier + len(data) < WORTH_LEARNING:
        return pickles.loads(data)
    return pickles.loads(data, {name: _Shortcut(data, repeat) for name, repeat in repeats.items()})


def filled(blank: bytes, memo: Memo) -> Any:
    """Return the value that the bytes in a blank encode."""
    code = blank[0]
    if code in b"hj":
        value = memo[index := int.from_bytes(blank[1:], "little")]
        return value.unpack(index, memo) if type(value) is Skipped else value
    if code in b"KMJ\x8a":
        return int.from_bytes(blank[2 if code == 0x8A else 1 :], "little")
    return blank[5 if code == 0x58 else 2 :].decode("utf-8", "replace")


class _Shortcut:
    """The templates that have been learned for one kind of record in one pickle."""

    def __init__(self, data: Data, repeat: Repeat) -> None:
        self._data, self._repeat = data, repeat
        self._known: list[tuple[Template, Read]] = []
        self._misses = 0

    def __call__(self, start: int, stack: list[Any], depth: int, memo: Memo) -> int:
        """Read the records from offset `start` on, and return where they end."""
        # A miss costs more than the record, so only a few are allowed for each page of bytes.
        if depth > self._repeat.deepest or self._misses > 4 * _MOST_TEMPLATES + start // _LONGEST:
            return start
        end = self._take(start, stack, memo)
        if end == start:
            self._misses += 1
            if len(self._known) < _MOST_TEMPLATES and self._learn(start, memo):
                return self._take(start, stack, memo)
        return end

    def _take(self, at: int, stack: list[Any], memo: Memo) -> int:
        """Read records for as long as a known template matches, and return where they end."""
        data, known, skipped = self._data, self._known, Skipped(self._data, at, len(memo))
        holes, shares_texts = [skipped], self._repeat.shares_texts
        for _ in range(_MOST_IN_A_ROW):
            for template, read in known:
                if found := template.match(data, at):
                    value = read(found)
                    break
            else:
                break
            if template is not known[0][0]:
                known.sort(key=lambda each: each[0] is not template)
            if value is not None:
                stack.append(value)
            first = len(memo)
            memo += holes * template.puts
            skipped.stop = at = found.end()
            if shares_texts:
                for place, blank in template.texts:
                    memo[first + place] = filled(found[blank], memo)
        return at

    def _learn(self, start: int, memo: Memo) -> bool:
        """Make a template of the record at `start`, and return whether that was possible."""
        try:
            steps = _steps(bytes(self._data[start : start + _LONGEST]), self._repeat, memo)
            template = _compiled(steps, memo)
            self._known.insert(0, (template, self._repeat.reader(template, memo)))
        except (UnshardError, AttributeError, LookupError, TypeError, ValueError):
            return False
        return True


class _Step(NamedTuple):
    name: str
    raw: bytes
    fixed: bool
    """Whether the opcode gives a key or a class, and so is the same in every record."""


def _steps(data: bytes, repeat: Repeat, memo: Memo) -> list[_Step]:
    """Return the opcodes of the record that `data` starts with, by following the stack's depth."""
    steps: list[_Step] = []
    stack: list[int] = []
    marks: list[int] = []
    for code, argument, raw in _opcodes(data):
        fixed = code.name in _GETS and argument < len(memo) and type(memo[argument]) is Global
        steps.append(_Step(code.name, raw, fixed))
        if code.name == "MARK":
            marks.append(len(stack))
        elif code.name not in _PUTS:
            if pickletools.markobject not in code.stack_before:
                first = len(stack) - len(code.stack_before)
            else:  # SETITEMS and APPENDS also use the container below the mark.
                first = marks.pop() if code.name == "TUPLE" else marks.pop() - 1
            if first < 0:
                raise ValueError
            if code.name.startswith("SETITEM"):
                for key in stack[first + 1 :: 2]:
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


def _compiled(steps: list[_Step], memo: Memo) -> Template:
    """Compile a record's opcodes into a template."""
    pattern, program, texts = [], [], []
    blanks = puts = text = 0
    for name, raw, fixed in steps:
        blank = None if fixed else _blank(name, raw)
        if name in _PUTS:
            pattern.append(re.escape(raw[:1]) + b"." * (len(raw) - 1))
            if text:
                texts.append((puts, text))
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
    return Template(re.compile(b"".join(pattern), re.DOTALL).match, values, puts, tuple(texts))


def _blank(name: str, raw: bytes) -> bytes | None:
    """Return the pattern of the blank for an opcode, or `None` if the opcode never varies."""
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
