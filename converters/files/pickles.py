"""Read a pickle into inert records, without importing or calling anything that it names.

The standard unpickler can be kept from importing, but a few bytes can still make it allocate
gigabytes or overflow the C stack. This reader does a bounded amount of work for each byte.
"""

import pickle as op
import struct
from collections.abc import Callable, Mapping
from itertools import repeat
from typing import Any, NamedTuple

from unshard.arch import UnshardError
from unshard.converters.gc_pause import gc_paused

MOST_BYTES = 128 << 20
MOST_STEPS = 8_000_000
"""Opcodes run one by one. Each byte that a shortcut skips allows one more, since a large checkpoint
has some records to run for each tensor."""
MOST_NESTING = 200
MOST_STACK = 1_000_000
MOST_ITEMS = 2_000_000
MOST_KEY = 1000
_ROUND = 10_000  # The limits are checked after every so many steps.
_RARE_STEPS = 3  # The less common opcodes are slower, and count as this many further steps.
_TOO_DEEP = f"its pickle nests deeper than {MOST_NESTING} levels, the limit."
_TOO_MANY = f"it lists over {MOST_ITEMS:,} tensors or other items in one place, the limit."


class Global(NamedTuple):
    """A class or function that the pickle names."""

    module: str
    name: str


class Record:
    """An object that the pickle would have made: its maker's name, arguments and state."""

    __slots__ = ("args", "kind", "state")

    def __init__(self, maker: Any, args: Any) -> None:
        self.kind: str = maker.name if type(maker) is Global else ""
        self.args: tuple[Any, ...] = args if type(args) is tuple else ()
        self.state: Any = None

    @property
    def fields(self) -> dict[Any, Any]:
        state = self.state
        return state if type(state) is dict else fields_of(state)


def fields_of(state: Any) -> dict[Any, Any]:
    """Return an object's attributes. A class with slots pickles them as a pair of dicts."""
    if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:
        return {**state[0], **state[1]} if type(state[0]) is dict else state[1]
    return state if type(state) is dict else {}


_PERSISTENT, _OPAQUE = Global("", "persistent_id"), Global("", "opaque")
_MAPPINGS = "OrderedDict", "defaultdict"
_U4, _I4, _F8 = (struct.Struct(layout).unpack_from for layout in ("<I", "<i", ">d"))
# For each opcode that has a length: the width of the length, and the kind of its bytes.
_SIZED = {
    code[0]: (width, kind)
    for kind, codes in {
        "text": {op.BINUNICODE8: 8},
        "bytes": {op.SHORT_BINBYTES: 1, op.BINBYTES: 4, op.BINBYTES8: 8, op.BYTEARRAY8: 8},
        "latin": {op.SHORT_BINSTRING: 1, op.BINSTRING: 4},
        "number": {op.LONG1: 1, op.LONG4: 4},
    }.items()
    for code, width in codes.items()
}


Data = bytes | bytearray
Memo = list[Any]
Shortcut = Callable[[int, list[Any], int, Memo], int]
"""Reads repeated records quickly. It is given a record's offset, the stack, the number of open
marks and the memo, and returns the offset to go on from."""


class Skipped:
    """A placeholder in the memo for each object of the records that a shortcut skipped."""

    __slots__ = ("data", "first", "start", "stop")

    def __init__(self, data: Data, start: int, first: int) -> None:
        self.data, self.start, self.stop, self.first = data, start, start, first

    def unpack(self, index: int, memo: Memo) -> Any:
        """Run the skipped records after all, and return the object that the pickle refers to."""
        refill: Any = _Refill(memo, self.first)
        evaluate(self.data[self.start : self.stop], refill)
        self.start, self.first = self.stop, len(refill)
        return memo[index]


class _Refill:
    """A view of the memo as it was at an earlier record. New objects replace the placeholders."""

    def __init__(self, memo: Any, size: int) -> None:
        self._memo: Memo = memo._memo if type(memo) is _Refill else memo
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        return self._memo[range(self._size)[index]]

    def append(self, value: Any) -> None:
        self._memo[self._size] = value
        self._size += 1


def evaluate(opcodes: Data, memo: Memo) -> Any:
    """Run a part of the pickle that is being loaded, and return its last value."""
    return _run(opcodes + op.STOP, memo, {})


def loads(data: Data, shortcuts: Mapping[str, Shortcut] | None = None) -> Any:
    """Return the pickle's value, made of dicts, lists, tuples, scalars, `Global`s and `Record`s.

    `shortcuts` is keyed by the name of the class or function that starts a repeated record.

    >>> import fractions, pickle
    >>> record = loads(pickle.dumps(fractions.Fraction(1, 3)))
    >>> record.kind
    'Fraction'
    """
    if data.startswith((b"}q", b"]q", b"(dp", b"(lp", b"ccollections\n")):
        raise UnshardError("its pickle is of protocol 0 or 1. Load it and `torch.save` it again.")
    try:
        with gc_paused():
            return _run(data, [], shortcuts or {})
    except UnshardError:
        raise
    except RecursionError:
        raise UnshardError(_TOO_DEEP) from None
    except (IndexError, KeyError, TypeError, ValueError, struct.error):
        raise UnshardError("its pickle is damaged or cut short. Copy it again.") from None


def check_size(size: int, most: int = MOST_BYTES) -> None:
    """Refuse a pickle that is too large, before it is read."""
    if size > most:
        raise UnshardError(f"its pickle has {size:,} bytes; the limit is {most:,}.")


def _run(data: Data, memo: Memo, shortcuts: Mapping[str, Shortcut]) -> Any:
    # This is one loop with literal opcodes, the commonest first, because it runs millions of times.
    stack: list[Any] = []
    marks: list[int] = []
    at, steps_left = 0, MOST_STEPS
    while steps_left > 0:
        steps_left -= _ROUND
        for _ in repeat(None, _ROUND):
            code = data[at]
            at += 1
            if code == 0x68 or code == 0x6A:  # BINGET, LONG_BINGET
                start = at - 1
                index, at = (data[at], at + 1) if code == 0x68 else (_U4(data, at)[0], at + 4)
                value = memo[index]
                if type(value) is Skipped:
                    value = value.unpack(index, memo)
                elif shortcuts and type(value) is Global and value.name in shortcuts:
                    end = shortcuts[value.name](start, stack, len(marks), memo)
                    if end > start:
                        at, steps_left = end, steps_left + end - start
                        if data[at] == 0x72:  # LONG_BINPUT
                            memo.append(stack[-1])
                            at += 5
                        _check_stack(stack)
                        continue
                stack.append(value)
                continue
            if code < 0x52:
                if code == 0x4B:  # BININT1
                    stack.append(data[at])
                    at += 1
                elif code == 0x28:  # MARK
                    marks.append(len(stack))
                    if len(marks) > MOST_NESTING:
                        raise UnshardError(_TOO_DEEP)
                elif code == 0x29:  # EMPTY_TUPLE
                    stack.append(())
                elif code == 0x4D:  # BININT2
                    stack.append(data[at] + 256 * data[at + 1])
                    at += 2
                elif code == 0x4E:  # NONE
                    stack.append(None)
                elif code == 0x4A:  # BININT
                    stack.append(_I4(data, at)[0])
                    at += 4
                elif code == 0x51:  # BINPERSID
                    stack[-1] = Record(_PERSISTENT, stack[-1])
                elif code == 0x2E:  # STOP
                    return stack.pop()
                else:
                    at = _rare(code, data, at, stack, marks, memo)
                    steps_left -= _RARE_STEPS
                continue
            if code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
                args = stack.pop()
                made = Record(stack[-1], args)
                stack[-1] = _mapping(made) if made.kind in _MAPPINGS else made
            elif code == 0x85:  # TUPLE1
                stack[-1] = (stack[-1],)
            elif code == 0x7D:  # EMPTY_DICT
                stack.append({})
            elif code == 0x62:  # BUILD
                state = stack.pop()
                if type(stack[-1]) is Record:
                    stack[-1].state = state
            elif code == 0x75 or code == 0x73:  # SETITEMS, SETITEM
                start = marks.pop() if code == 0x75 else len(stack) - 2
                if type(target := stack[start - 1]) is dict:
                    for index in range(start, len(stack), 2):
                        key = stack[index]
                        plain = type(key) is str and len(key) <= MOST_KEY
                        target[key if plain else _key(key)] = stack[index + 1]
                    if len(target) > MOST_ITEMS:
                        raise UnshardError(_TOO_MANY)
                del stack[start:]
            elif code == 0x86:  # TUPLE2
                last = stack.pop()
                stack[-1] = (stack[-1], last)
            elif code == 0x87:  # TUPLE3
                last, middle = stack.pop(), stack.pop()
                stack[-1] = (stack[-1], middle, last)
            elif code == 0x74:  # TUPLE
                start = marks.pop()
                stack[start:] = [tuple(stack[start:])]
            elif code == 0x58 or code == 0x8C:  # BINUNICODE, SHORT_BINUNICODE
                start, size = (at + 4, _U4(data, at)[0]) if code == 0x58 else (at + 1, data[at])
                at = start + size
                stack.append(data[start:at].decode("utf-8", "replace"))
            elif code == 0x88 or code == 0x89:  # NEWTRUE, NEWFALSE
                stack.append(code == 0x88)
            else:
                at = _rare(code, data, at, stack, marks, memo)
                steps_left -= _RARE_STEPS
            # Most of these are followed by a memo opcode, which need not cost a turn of the loop.
            if data[at] == 0x94:  # MEMOIZE
                memo.append(stack[-1])
                at += 1
            elif data[at] == 0x72 and data[at + 1] == len(memo) % 256:  # LONG_BINPUT
                memo.append(stack[-1])
                at += 5
        _check_stack(stack)
        _check_nesting(stack)
    raise UnshardError(f"its pickle takes over {MOST_STEPS:,} steps, the limit.")


def _check_stack(stack: list[Any]) -> None:
    if len(stack) > MOST_STACK:
        raise UnshardError(f"its pickle holds over {MOST_STACK:,} open items, the limit.")


def _check_nesting(stack: list[Any]) -> None:
    """Refuse deep nesting. Containers of one item nest without marks, so follow the newest down."""
    value, seen = stack[-1] if stack else None, set()
    while type(value) in (list, tuple, dict) and value and id(value) not in seen:
        seen.add(id(value))
        if len(seen) > MOST_NESTING:
            raise UnshardError(_TOO_DEEP)
        value = next(reversed(value.values() if type(value) is dict else value))


def _rare(code: int, data: Data, at: int, stack: list[Any], marks: list[int], memo: Memo) -> int:
    """Run one of the less common opcodes, and return the offset of the next opcode."""
    if code in _SIZED:
        width, kind = _SIZED[code]
        end = at + width + int.from_bytes(data[at : at + width], "little")
        stack.append(_decoded(kind, data[at + width : end]))
        return min(end, len(data))
    match bytes([code]):
        case op.MEMOIZE:
            memo.append(stack[-1])
        case op.BINPUT | op.LONG_BINPUT:
            end = at + (1 if code == op.BINPUT[0] else 4)
            if int.from_bytes(data[at:end], "little") != len(memo):
                raise ValueError  # Picklers number their objects in turn.
            memo.append(stack[-1])
            return end
        case op.PROTO:
            return at + 1
        case op.FRAME:
            return at + 8
        case op.BINFLOAT:
            stack.append(_F8(data, at)[0])
            return at + 8
        case op.GLOBAL:
            end = data.index(b"\n", data.index(b"\n", at) + 1)
            stack.append(Global(*data[at:end].decode(errors="replace").split("\n")))
            return end + 1
        case op.STACK_GLOBAL:
            name, module = stack.pop(), stack.pop()
            if type(name) is not str or type(module) is not str:
                raise TypeError
            stack.append(Global(module, name))
        case op.EXT1 | op.EXT2 | op.EXT4:
            stack.append(_OPAQUE)
            return at + (1 << code - op.EXT1[0])
        case op.EMPTY_LIST | op.EMPTY_SET:
            stack.append([])
        case op.APPEND | op.APPENDS | op.ADDITEMS:
            start = len(stack) - 1 if code == op.APPEND[0] else marks.pop()
            if type(target := stack[start - 1]) is list:
                target += stack[start:]
                if len(target) > MOST_ITEMS:
                    raise UnshardError(_TOO_MANY)
            del stack[start:]
        case op.FROZENSET | op.LIST:
            start = marks.pop()
            stack[start:] = [stack[start:]]
        case op.NEWOBJ_EX:
            stack[-3:] = [Record(stack[-3], stack[-2])]
        case op.POP:
            stack.pop()
        case op.POP_MARK:
            del stack[marks.pop() :]
        case _:
            raise ValueError
    return at


def _decoded(kind: str, raw: Data) -> Any:
    if kind == "number":
        # Random-number states reach 128 bits; far longer numbers are only slow to handle.
        return int.from_bytes(raw, "little", signed=True) if len(raw) <= 32 else Record(_OPAQUE, ())
    if kind == "bytes":
        return bytes(raw)
    return raw.decode("utf-8" if kind == "text" else "latin-1", errors="replace")


def _key(key: Any) -> Any:
    """Wrap a dict key that is unsafe to hash.

    Hashing a nested tuple can overflow the stack, and big numbers can be made to collide.
    """
    if type(key) is Record or (type(key) is int and abs(key) < 1 << 32):
        return key
    return Record(_OPAQUE, (key,))


def _mapping(made: Record) -> Any:
    # Python 3 fills these with SETITEMS. One made from arguments stays a record.
    return {} if made.kind == "defaultdict" or not made.args else made
