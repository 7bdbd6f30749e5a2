"""One safetensors file for each rank, from PyTorch's HF writer: NeMo's trainers and torchtitan.

The files record where each piece starts, but neither a tensor's whole shape nor the number of
ranks.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import add
from statistics import mode

from unshard.arch import UnshardError
from unshard.arch.errors import listing, spans
from unshard.arch.names.transformers import USUAL_HEAD
from unshard.converters.files.safetensors import read_pieces
from unshard.converters.findings import about
from unshard.converters.sources.catalogue import Catalogue, Hints, Replica
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.prefetch import read_ahead
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.coverage import tiling_fault
from unshard.converters.tensors.lazy import LazyTensor, Shape, Tensors, overlay

_FILE = re.compile(
    r"shard-(?P<rank>\d{1,6})-model-(?P<number>\d{1,6})-of-(?P<count>\d{1,6})\.safetensors"
)
_LISTED = ".hf_metadata/fqn_to_file_index_mapping.json"
_GATHER = "Gather the shard-* files of all ranks of one save."


class ShardedSafetensors(Checkpoint):
    """A folder of safetensors files, each of which holds one rank's pieces."""

    format = "sharded safetensors"
    needs_spec = False

    @classmethod
    def detect(cls, folder: StoragePath, names: Sequence[str]) -> bool:
        return any(map(_FILE.fullmatch, names))

    def _found(self) -> list[re.Match[str]]:
        return list(filter(None, map(_FILE.fullmatch, names_in(self.path))))

    def files(self) -> list[StoragePath]:
        return [self.path / file[0] for file in self._found()]

    def read(self, hints: Hints) -> Catalogue:
        found = self._found()
        if len(counts := {file["count"]: file[0] for file in found}) > 1:
            raise UnshardError(
                f"{self.path} holds {listing(counts.values())}, which are from different saves. "
                "Keep the files of one."
            )
        ranks = {int(file["rank"]) for file in found}
        catalogue = Catalogue(naming="hf", parallel_sizes={"world": max(ranks)})
        pieces: dict[str, list[tuple[Shape, LazyTensor]]] = defaultdict(list)
        for _, fetch in read_ahead(read_pieces, self.files()):
            with catalogue.problems.collecting():
                for name, corner, piece in fetch():
                    pieces[name].append((corner, piece))
        catalogue.problems.refuse()
        for name, own in pieces.items():
            with catalogue.problems.collecting(name):
                catalogue.tensors[name] = _whole(name, own, catalogue.replicas)
        with about(self.path):
            if catalogue.problems and (absent := set(range(1, max(ranks))) - ranks):
                raise UnshardError(f"it has no files of shard {spans(absent)}. {_GATHER}")
            if not catalogue.problems:
                _check_last_ranks(catalogue, hints, max(ranks))
        if not catalogue.problems and (gap := self._unfound(catalogue.tensors, found)):
            catalogue.doubt = f"{self.path}: {gap}. {_GATHER}"
            if not hints.has_spec:
                raise UnshardError(catalogue.doubt)
        return catalogue

    def _unfound(self, tensors: Tensors, found: list[re.Match[str]]) -> str | None:
        """Return a sign that a file is lost, from the files' numbers or the trainer's list."""
        numbers = set(range(1, int(found[0]["count"]) + 1)) - {int(f["number"]) for f in found}
        if numbers:
            return f"no rank has file {spans(numbers)} of the model"
        listed = read_json(self.path / _LISTED) if (self.path / _LISTED).exists() else {}
        # A tied head is listed but not saved.
        if absent := [n for n in listed if n not in tensors and not n.endswith(USUAL_HEAD)]:
            return f"{_LISTED} lists {listing(absent)}, which no file holds"
        return None


def _whole(
    name: str, pieces: list[tuple[Shape, LazyTensor]], replicas: list[Replica]
) -> LazyTensor:
    """Join a tensor's pieces, and add any piece that was saved twice to `replicas`."""
    if len({len(corner) for corner, _ in pieces}) > 1:
        raise UnshardError(f"its pieces differ in their number of axes. {_GATHER}")
    ends = (map(add, corner, piece.shape) for corner, piece in pieces)
    shape, kept = tuple(map(max, zip(*ends))), dict[tuple[Shape, Shape], LazyTensor]()
    for corner, piece in pieces:
        if (first := kept.setdefault((corner, piece.shape), piece)) is not piece:
            replicas.append(Replica(name, first, piece, inferred=True))
    whole = overlay([kept[place].at(place[0], shape) for place in sorted(kept)])
    if fault := tiling_fault(whole):
        raise UnshardError(f"{fault}. {_GATHER}")
    return whole


def _check_last_ranks(catalogue: Catalogue, hints: Hints, last: int) -> None:
    """Refuse a save whose last ranks' files are lost.

    Without those files each tensor still looks whole, only shorter. The config's sizes show that,
    and so do the same tensors of other layers.
    """
    tensors = catalogue.tensors
    hidden, vocab = hints.size("hidden_size"), hints.size("vocab_size")
    matrices = [t for t in tensors.values() if len(t.shape) == 2 and t.pieces]
    widest = max((t for t in matrices if t.shape[1] == hidden), key=_rows, default=None)
    short: list[str] = []
    # An adapter alone has no tensor of the hidden size to go by, but its two factors share a rank.
    if any(".lora_" in name for name in tensors):
        short += _short_factors(tensors)
    elif widest:
        vectors = [t for t in tensors.values() if len(t.shape) == 1]
        if vectors and all(t.shape != (hidden,) for t in vectors):
            short.append(f"no vector has the config's hidden_size, {hidden}")
        # The embedding may be narrower than the layers.
        if _rows(widest) < vocab and _is_even(widest) and all(_rows(t) != vocab for t in matrices):
            short.append(f"no matrix has the {vocab} rows of the config's vocab_size")
    elif hints.config and not hints.has_spec and not _shows_last_rank(tensors, vocab):
        catalogue.mismatches.append(
            f"shard {last} may not be the last: the files record no whole shapes, and no tensor "
            "has the config's hidden_size or vocab_size to show that the others are whole"
        )
    short += _short_beside_peers(tensors, widest, last)
    if short:
        raise UnshardError(
            f"the tensors are too short, as when the last rank's files are lost: {short[0]}. "
            f"Shard {last} is the last one here. {_GATHER} If they are all here, check the config."
        )


def _shows_last_rank(tensors: Tensors, vocab: int) -> bool:
    """Return whether some tensor that all ranks share is shown to have its whole length."""
    most = max((len(tensor.pieces) for tensor in tensors.values()), default=0)
    shared = [tensor for tensor in tensors.values() if len(tensor.pieces) == most and tensor.shape]
    if not all(map(_is_even, shared)):
        return True
    if vocab:
        return any(len(tensor.shape) == 2 and _rows(tensor) == vocab for tensor in shared)
    # Where rows are cut, columns are not. So the usual vector must be as long as the usual row.
    lengths = [_rows(tensor) for tensor in shared if len(tensor.shape) == 1]
    widths = [tensor.shape[1] for tensor in shared if len(tensor.shape) == 2]
    return most > 1 and bool(lengths and widths) and mode(lengths) == mode(widths)


def _rows(tensor: LazyTensor) -> int:
    return tensor.shape[0]


def _is_even(tensor: LazyTensor) -> bool:
    """Return whether all pieces have one shape. Only a tensor's last piece can be smaller."""
    return len({piece.shape for piece in tensor.pieces}) == 1


def _short_factors(tensors: Tensors) -> Iterator[str]:
    """Describe each LoRA factor A that has fewer rows than its B has columns."""
    for name, down in tensors.items():
        up = tensors.get(name.replace(".lora_A.", ".lora_B.")) if ".lora_A." in name else None
        if up and len(up.shape) == len(down.shape) == 2 and down.shape[0] < up.shape[1]:
            yield f"{name} has {down.shape[0]} rows for a rank of {up.shape[1]}"


def _short_beside_peers(tensors: Tensors, widest: LazyTensor | None, world: int) -> Iterator[str]:
    """Describe each tensor that has fewer pieces than the same tensor of another layer.

    That happens when one of a rank's several files is lost.
    """
    kinds: dict[tuple[str, Shape], dict[int, str]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if tensor.pieces and tensor.shape:
            first = tensor.pieces[0].shape
            by_token = widest and first == widest.pieces[0].shape and not re.search(r"\d", name)
            kinds["" if by_token else re.sub(r"\d+", "", name), first][len(tensor.pieces)] = name
    for (_, first), names in kinds.items():
        fewest, most = min(names), max(names)
        # A short tensor leaves the last ranks empty, but only by less than a row for each rank.
        if first[0] * (most - fewest) >= world and _is_even(tensors[names[fewest]]):
            yield f"{names[fewest]} has {fewest} pieces, and {names[most]} {most}"
