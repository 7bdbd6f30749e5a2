"""Read the state dicts of many ranks, in which nearly every record repeats another.

In one file, the records of DTensors of one shape differ only in the key of their storage. One
rank's file differs from another's in the same way in each of those records. So, of a second rank,
only the first record of each kind is parsed, and numpy compares the rest.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view as windows

from unshard.converters.files import pickles
from unshard.converters.files.fast import pickle_templates
from unshard.converters.files.fast.pickle_templates import Match, Read, Repeat, Template, filled
from unshard.converters.files.pickles import Memo, Record, Skipped, fields_of
from unshard.converters.files.torch_file import unwrapped

_REBUILD = "_rebuild_from_type_v2"
_BETWEEN = re.compile(rb"r....X(.)\0\0\0(.{,255})r....", re.DOTALL)
_MOST_GUIDES = 3


class Entries(NamedTuple):
    """The value of one entry of a state dict, and of the following entries that were skipped."""

    likes: list[Record]
    """For each entry, a record that equals the entry's own except for the storage."""
    storages: list[bytes]
    """The archive's member that holds each entry's values."""
    more_names: list[str]
    """The names of the entries after the first."""


@dataclass(slots=True)
class _Seen:
    """Where a DTensor's record lies in a pickle."""

    start: int
    stop: int
    key: tuple[int, int]
    first: Match
    """The first record of the same kind."""
    memo: range
    storage: bytes


class StateDicts:
    """A loader for the pickles of one save's ranks, which learns from each for the next."""

    def __init__(self) -> None:
        self._guides: list[_Guide] = []
        self._unguided = 0

    def loads(self, data: bytes) -> Any:
        """Load one rank's pickle. An `Entries` stands for one or more DTensors."""
        for guide in self._guides:
            if guide.fits(data):
                return pickles.loads(data, {_REBUILD: guide.shortcut(data)})
        seen: list[_Seen] = []
        repeat = Repeat("REDUCE", lambda template, memo: _reader(template, memo, seen), deepest=1)
        root = pickle_templates.loads(data, {_REBUILD: repeat}, self._unguided)
        self._unguided += len(data)
        if seen:
            # One rank's pickle may be a byte shorter than the others', so earlier guides are kept.
            self._guides = [_Guide(data, seen), *self._guides][:_MOST_GUIDES]
        return root


def storage_of(record: Record) -> Any:
    """Return the key of the storage that holds a DTensor's local values."""
    _, subclass, _, state = record.args
    if subclass.name != "DTensor":
        raise ValueError
    return unwrapped(fields_of(state)["_local_tensor"])[1][0].args[2]


def _reader(template: Template, memo: Memo, seen: list[_Seen]) -> Read:
    """Return a reader for this template's DTensors, which lists each in `seen`."""
    blank = storage_of(template.values[0])
    kinds: dict[tuple[bytes, ...], tuple[Match, Record]] = {}

    def read(found: Match) -> Entries:
        blanks, size = found.groups(), len(memo)
        kind = blanks[: blank - 1] + blanks[blank:]
        if kind not in kinds:
            kinds[kind] = found, pickles.evaluate(found[0], memo)
            del memo[size:]
        (first, like), key = kinds[kind], filled(found[blank], memo)
        if type(key) is not str:
            raise ValueError
        storage, puts = f"data/{key}".encode(), range(size, size + template.puts)
        seen.append(_Seen(*found.span(), found.span(blank), first, puts, storage))
        return Entries([like], [storage], [])

    return read


class _Stretch(NamedTuple):
    """Entries in a row, each of which repeats an earlier record."""

    stop: int
    memo: range
    firsts: list[int]
    storages: list[bytes]
    more_names: list[str]


class _Guide:
    """One rank's parsed pickle, which guides the reading of other pickles of the same length."""

    def __init__(self, data: bytes, seen: list[_Seen]) -> None:
        self._data = np.frombuffer(data, np.uint8)
        self._firsts = {x.start: x for x in seen if x.first.start() == x.start}
        repeats = [x for x in seen if x.start not in self._firsts and _stands_alone(data, x)]
        self._stretches = dict(_stretches(data, repeats))
        pinned = np.zeros(len(data), bool)
        for start, stretch in self._stretches.items():
            pinned[start : stretch.stop] = True
        alike = defaultdict(list)
        for repeat in repeats:
            for side, model in zip(
                _around_key(repeat), _around_key(self._firsts[repeat.first.start()])
            ):
                pinned[side.start : side.stop] = False
                alike[model].append(side.start if len(side) == len(model) else len(data))
        self._pinned = np.flatnonzero(pinned)
        self._alike = {model: np.array(starts) for model, starts in alike.items()}
        self._usable = all(starts.max() < len(data) for starts in self._alike.values())

    def fits(self, data: bytes) -> bool:
        """Return whether `data` has the same names and storages, and repeats in the same places."""
        if len(data) != len(self._data) or not self._usable:
            return False
        for start, seen in self._firsts.items():
            found = seen.first.re.match(data, start)
            if not found or found.regs != seen.first.regs:
                return False
        changes = self._data ^ np.frombuffer(data, np.uint8)
        return not changes[self._pinned].any() and all(
            (windows(changes, len(model))[starts] == changes[model.start : model.stop]).all()
            for model, starts in self._alike.items()
        )

    def shortcut(self, data: bytes) -> pickles.Shortcut:
        """Return a shortcut that parses the first record of each kind, and skips the repeats."""
        likes: dict[int, Record] = {}

        def take(start: int, stack: list[Any], depth: int, memo: Memo) -> int:
            if depth <= 1 and (first := self._firsts.get(start)):
                likes[start] = pickles.evaluate(data[start : first.stop], memo)
                stack.append(likes[start])
                return first.stop
            stretch = self._stretches.get(start)
            if depth > 1 or not stretch or stretch.memo.start != len(memo):
                return start
            stop, objects, firsts, storages, names = stretch
            stack.append(Entries(list(map(likes.__getitem__, firsts)), storages, names))
            skipped = Skipped(data, start, len(memo))
            skipped.stop = stop
            memo += [skipped] * len(objects)
            return stop

        return take


def _stands_alone(data: bytes, seen: _Seen) -> bool:
    """Return whether the record spells out its storage's key, and a LONG_BINPUT follows it."""
    return data[seen.key[0]] not in b"hj" and data[seen.stop] == 0x72


def _around_key(seen: _Seen) -> tuple[range, range]:
    return range(seen.start, seen.key[0]), range(seen.key[1], seen.stop)


def _stretches(data: bytes, repeats: list[_Seen]) -> Iterator[tuple[int, _Stretch]]:
    """Join the repeats that follow each other into stretches, and yield each with its offset."""
    rows: list[tuple[list[_Seen], list[str]]] = []
    for repeat in repeats:
        between = _BETWEEN.fullmatch(data, rows[-1][0][-1].stop, repeat.start) if rows else None
        if between and between[1][0] == len(between[2]):
            rows[-1][0].append(repeat)
            rows[-1][1].append(between[2].decode("utf-8", "replace"))
        else:
            rows.append(([repeat], []))
    for row, names in rows:
        # With the last record's LONG_BINPUT, or a reference to that would give the whole stretch.
        stop, objects = row[-1].stop + 5, range(row[0].memo.start, row[-1].memo.stop + 1)
        firsts, storages = [x.first.start() for x in row], [x.storage for x in row]
        yield row[0].start, _Stretch(stop, objects, firsts, storages, names)
