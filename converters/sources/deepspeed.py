"""DeepSpeed ZeRO: fp32 master weights from the optimizer's files, and the rest from the model's."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from unshard.arch import UnshardError
from unshard.arch.errors import listing, spans
from unshard.arch.names.adapters import QUANT_STATE
from unshard.converters.findings import Problems, about
from unshard.converters.sources.catalogue import Catalogue, Hints, Replica
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.deepspeed_files import (
    ANY_FILE,
    FILE,
    ModelStates,
    OptimStates,
    read_model_states,
    read_optim_states,
    refuse_variants,
)
from unshard.converters.sources.deepspeed_partitions import end_to_end, side_by_side
from unshard.converters.sources.find_model import without_prefix
from unshard.converters.sources.trainer_state import other_weights_in_file
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.prefetch import read_ahead
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.computed import cast
from unshard.converters.tensors.lazy import LazyTensor, Tensors

T = TypeVar("T")
_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_GATHER = "After a run on several machines, gather the files from all of them."


class DeepSpeedZero(Checkpoint):
    """The folder of one DeepSpeed save, such as `global_step500`."""

    format = "deepspeed"
    needs_spec = False
    state_beside = "above"

    @classmethod
    def detect(cls, folder: StoragePath, names: Sequence[str]) -> bool:
        return any(map(ANY_FILE.fullmatch, names))

    def holds_weights(self) -> bool:
        refuse_variants(self.path, names_in(self.path))
        return True

    def files(self) -> list[StoragePath]:
        return [self.path / name for name in names_in(self.path) if FILE.fullmatch(name)]

    def is_pruned(self) -> bool:
        """Return whether the optimizer files, which hold the fp32 master weights, are gone."""
        models = self._by_rank("model")
        return (
            not self._by_rank("optim") and 0 in models and bool(read_model_states(models[0]).groups)
        )

    def _by_rank(self, kind: str) -> dict[int, StoragePath]:
        """Return each rank's file of one kind, `model` or `optim`."""
        paths: dict[int, StoragePath] = {}
        for file in filter(None, map(FILE.fullmatch, names_in(self.path))):
            if file["kind"] == kind:
                path = self.path / file[0]
                if (first := paths.setdefault(int(file["rank"] or 0), path)) is not path:
                    raise UnshardError(
                        f"{self.path} holds both {first.name} and {path.name}, which are from "
                        "different saves. Keep the files of one."
                    )
        return paths

    def read(self, hints: Hints) -> Catalogue:
        models = self._by_rank("model")
        if 0 not in models:
            raise UnshardError(
                f"{self.path} lacks rank 0's model states ({_WHOLE_MODEL}, with zero_pp_rank_0_ in "
                f"front at stage 3), which hold the parameters' names and shapes. {_GATHER}"
            )
        model, stage_3 = read_model_states(models[0]), models[0].name != _WHOLE_MODEL
        ranks = self._optimizers(stage_3) if model.groups else []
        catalogue = Catalogue(naming="hf", others=model.others)
        if ranks:
            catalogue.others += other_weights_in_file(self._by_rank("optim")[0], "optimizer")
            catalogue.parallel_sizes = {"world": len(ranks), "zero_stage": ranks[0].stage}
            # Stage 1 never saves frozen parameters apart, so their absence shows nothing there.
            catalogue.excludes_frozen = ranks[0].stage > 1 and model.frozen is None
        with about(self.path):
            masters = dict(_masters(model, ranks))
        if stage_3:
            world = len(ranks) or max(models) + 1
            tensors = {name: tensor for name, tensor in model.module.items() if tensor.pieces}
            tensors |= self._frozen(model, models, world)
        else:
            tensors = dict(model.module)
            catalogue.replicas += _masters_vs_saved_weights(masters, model.module)
            if not masters:
                catalogue.notes += _note_on_saved_weights(model)
            if any(map(QUANT_STATE.fullmatch, tensors)):
                # A QLoRA run is rebuilt as it computed, so its factors are rounded like its base.
                masters = {name: t for name, t in masters.items() if name not in tensors}
        with about(self.path):
            _complete(catalogue, tensors | masters, model, hints)
        return catalogue

    def _optimizers(self, stage_3: bool) -> list[OptimStates]:
        """Read every rank's optimizer state, and refuse missing ranks and mixed saves."""
        paths = self._by_rank("optim")
        if not paths:
            if stage_3:
                raise UnshardError(
                    f"{self.path} has no *_optim_states.pt files, and at ZeRO stage 3 they are the "
                    "only copy of the trained weights. Restore them. If the trainer also exported "
                    "the model, name its .safetensors file."
                )
            return []
        ranks = _read_all(paths, read_optim_states)
        first = ranks[min(ranks)]
        kinds = {(r.stage == 3, r.world, len(r.masters), r.progress): n for n, r in ranks.items()}
        odd = [paths[rank].name for rank in kinds.values()] if len(kinds) > 1 else []
        if odd or (first.stage == 3) != stage_3 or max(ranks) >= first.world:
            raise UnshardError(
                f"{self.path} mixes the files of several saves: "
                f"{listing(odd or [paths[max(ranks)].name])} and the rest differ in step, stage "
                "or world size. Keep the files of one."
            )
        if absent := set(range(first.world)) - set(ranks):
            other_way = "" if stage_3 else " With none of them, the 16-bit weights are used."
            raise UnshardError(
                f"{self.path} lacks the optimizer states of rank {spans(absent)} of {first.world}, "
                f"which hold a part of the weights. {_GATHER}{other_way}"
            )
        return [ranks[rank] for rank in range(first.world)]

    def _frozen(self, model: ModelStates, paths: dict[int, StoragePath], world: int) -> Tensors:
        """Join stage 3's frozen parameters, which are cut up among the ranks' model states."""
        if not model.frozen:
            return {}
        if absent := set(range(world)) - set(paths):
            raise UnshardError(
                f"{self.path} lacks the model states of rank {spans(absent)} of {world}, which "
                f"hold a part of the frozen weights. {_GATHER}"
            )
        ranks = _read_all({rank: paths[rank] for rank in range(world)}, read_model_states)
        for rank, states in ranks.items():
            if states.step != model.step or states.fragments.keys() != model.frozen.keys():
                raise UnshardError(
                    f"{paths[rank]} is from another save than {paths[0].name}: their steps or "
                    "their frozen parameters differ. Keep the files of one."
                )
        tensors: Tensors = {}
        for name, shape in model.frozen.items():
            parts = [states.fragments[name] for states in ranks.values()]
            with about(self.path):
                if not parts[0].dtype.castable and parts[0].dtype.size == 1:
                    raise UnshardError(
                        f"its frozen {name} is quantised ({parts[0].dtype}), which unshard does "
                        "not read from DeepSpeed. Convert the trainer's own export of the adapter "
                        "instead, with --base."
                    )
                tensors.update(side_by_side({name: shape}, parts))
        return tensors


def _read_all(paths: dict[int, StoragePath], read: Callable[[StoragePath], T]) -> dict[int, T]:
    """Read each rank's file, and report the faults of all files at once."""
    problems, found = Problems(), {}
    for rank, fetch in read_ahead(lambda rank: read(paths[rank]), sorted(paths)):
        with problems.collecting():
            found[rank] = fetch()
    problems.refuse()
    return found


def _masters(model: ModelStates, ranks: list[OptimStates]) -> Iterator[tuple[str, LazyTensor]]:
    """Yield each trained parameter, cut out of the ranks' flat fp32 vectors."""
    if not ranks:
        return
    counts = [len(shapes) for shapes in model.groups]
    paddings = ranks[0].paddings or [[0] * count for count in counts]
    if len(ranks[0].masters) != len(counts) or list(map(len, paddings)) != counts:
        raise UnshardError(
            "its model states and optimizer states list different groups of parameters, so they "
            "are from different saves. Keep the files of one."
        )
    for group, shapes in enumerate(model.groups):
        parts = [rank.masters[group] for rank in ranks]
        if ranks[0].stage == 3:
            yield from side_by_side(shapes, parts)
        else:
            yield from end_to_end(shapes, paddings[group], parts)


def _masters_vs_saved_weights(masters: Tensors, module: Tensors) -> Iterator[Replica]:
    """Pair each rank's fp32 master weights with the saved 16-bit weights.

    They should be equal after rounding. If they are not, the ranks' files were mixed up.
    """
    for name, master in masters.items():
        live = module.get(name)
        if live and live.shape == master.shape and live.dtype.castable:
            for box in (piece.box for piece in master.pieces):
                yield Replica(name, cast(name, master.crop(box), live.dtype), live.crop(box))


def _note_on_saved_weights(model: ModelStates) -> Iterator[str]:
    """Say that the output has the 16-bit weights that the model ran with, and no masters."""
    dtypes = {t.dtype for t in model.module.values() if t.dtype.castable and t.dtype.size == 2}
    if dtypes:
        why = "The optimizer files are gone" if model.groups else "The run did not use ZeRO"
        yield (
            f"{why}, so these are the model's own 16-bit weights ({listing(map(str, dtypes))}), "
            "not the optimizer's fp32 masters."
        )


def _complete(catalogue: Catalogue, tensors: Tensors, model: ModelStates, hints: Hints) -> None:
    """Fill the catalogue: add each shared parameter's other names, and list the frozen ones."""
    trained = {name for shapes in model.groups for name in shapes}
    for alias, owner in model.shared.items():
        # Empty parameters all have one address, so DeepSpeed takes them for shared.
        if alias in trained or (alias in tensors and not tensors[alias].pieces):
            continue
        if owner in tensors:
            tensors[alias] = tensors[owner]
        else:
            # When DeepSpeed leaves out a frozen parameter, it overlooks its other names.
            tensors.pop(alias, None)
    names = dict.fromkeys([*tensors, *model.module, *model.shared.values()])
    own, others = without_prefix(names, hints)
    catalogue.tensors = {name: tensors[stored] for stored, name in own.items() if stored in tensors}
    catalogue.frozen = {name for stored, name in own.items() if stored not in tensors}
    if trained:
        trained |= {alias for alias, owner in model.shared.items() if owner in trained}
        catalogue.trained = {name for stored, name in own.items() if stored in trained}
    catalogue.others += others
    catalogue.only_trained = model.frozen is None or bool(catalogue.frozen)
