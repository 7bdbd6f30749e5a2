"""Seeded damage to the corpus ends in a refusal, or in the right model."""

import struct
from itertools import combinations
from random import Random

import pytest

from support.corpus import (
    CASES,
    assert_converted,
    case_args,
    copy_case,
    expected,
    load_tensors,
    snapshot,
)
from support.damage import edit_pickle, with_another_value
from unshard.arch import UnshardError
from unshard.registry import convert

pytestmark = pytest.mark.slow
SHARDS = ".pt", ".distcp"
ROUNDS = 8
# One rank, or only ranks whose files cannot be told apart.
ALIKE = (
    *("fsdp-world1", "megatron-lora-ranks-tp2-pp2", "megatron-ranks-mistral-critic-tp2"),
    *("megatron-ranks-mixtral-tp2-ep2", "megatron-ranks-qwen3-tp4-two-kv-heads"),
    "verl-legacy-qwen2-tied-tp2",
)


class Trial:
    """A copy of a corpus case, which is put right after each damage."""

    def __init__(self, case, folder):
        self.case, self.copy, self.folder = case, copy_case(case, folder), folder
        self.random, self.count = Random(case), 0
        self.sound = {
            self.copy / "ckpt" / name: data for name, data in snapshot(self.copy / "ckpt").items()
        }
        self.shards = [path for path in self.sound if path.suffix in SHARDS]
        self.shards += (path for path in self.sound if path.name == ".metadata")

    def convert(self):
        """The output and `None`, or `None` and the refusal."""
        self.count += 1
        out, args = self.folder / f"out-{self.count}", case_args(self.copy)
        options = {flag[2:].replace("-", "_"): value for flag, value in zip(args[::2], args[1::2])}
        if "lora_alpha" in options:
            options["lora_alpha"] = float(options["lora_alpha"])
        before = sorted(self.folder.iterdir())
        try:
            convert(self.copy / "ckpt", out, workers=1, **options)
        except UnshardError as error:
            assert sorted(self.folder.iterdir()) == before
            return None, str(error)
        return out, None

    def refusal_or_right_model(self, *damaged):
        out, message = self.convert()
        if out:
            assert_converted(out, self.case)
        self.repair(*damaged)
        return message

    def repair(self, *damaged):
        for path in damaged:
            path.write_bytes(self.sound[path])


@pytest.fixture(params=CASES)
def trial(request, tmp_path):
    return Trial(request.param, tmp_path)


def tensor_bytes(data):
    """The positions of tensor data in a file of archives, from their zip directories."""
    found, at = set(), 0
    while (end := data.find(b"PK\x05\x06\0\0\0\0", at)) >= 0:
        count, _, entry = struct.unpack_from("<HII", data, end + 10)
        entry += at
        for _ in range(count):
            size, name, extra, note, header = struct.unpack_from("<IHHH8xI", data, entry + 24)
            if b"/data/" in data[entry + 46 : entry + 46 + name]:
                start = at + header + 30 + sum(struct.unpack_from("<HH", data, at + header + 26))
                found.update(range(start, start + size))
            entry += 46 + name + extra + note
        at = end + 22
    return found


def flip(path, at, bit):
    data = bytearray(path.read_bytes())
    data[at] ^= 1 << bit
    path.write_bytes(data)


def test_a_cut_file_is_named_unless_no_weight_needs_it(trial):
    refusals = 0
    for path in trial.shards:
        for size in 0, trial.random.randrange(len(trial.sound[path])), -1:
            path.write_bytes(trial.sound[path][:size])
            if message := trial.refusal_or_right_model(path):
                assert str(path) in message
                refusals += 1
    assert refusals


def test_a_deleted_file_is_missed_unless_no_weight_needs_it(trial):
    refusals = 0
    for path in trial.sound:
        path.unlink()
        refusals += bool(trial.refusal_or_right_model(path))
    assert refusals


def test_a_bit_flipped_in_the_structure_never_gives_a_wrong_model(trial):
    for _ in range(2 * ROUNDS):
        path = trial.random.choice(trial.shards)
        structure = sorted(set(range(len(trial.sound[path]))) - tensor_bytes(trial.sound[path]))
        if structure:
            flip(path, trial.random.choice(structure), trial.random.randrange(8))
            trial.refusal_or_right_model(path)


def test_a_bit_flipped_in_a_weight_is_caught_by_convert_and_by_verify(trial, cli):
    sound, _ = trial.convert()
    base = ["--base", trial.copy / "base"] if (trial.copy / "base").exists() else []
    for _ in range(50):
        path = trial.random.choice(trial.shards)
        if not (positions := sorted(tensor_bytes(trial.sound[path]))):
            continue
        flip(path, trial.random.choice(positions), 6)
        out, message = trial.convert()
        if out:  # The bit belongs to the optimizer, or to something else that is not read.
            assert_converted(out, trial.case)
        else:  # Where another rank holds a copy, comparing the two finds the damage first.
            verified = cli("verify", sound, "--source", trial.copy / "ckpt", *base, status=None)
            assert verified.status
            for said in message, verified.out + verified.err:
                assert "ranks' copies" in said or ("checksum" in said and f"{path}: " in said)
            return
        trial.repair(path)
    pytest.fail("no flip reached a weight")


def can_tell_apart(a, b, trial):
    """Equal shards of TP or EP peers say nothing of their rank; docs/errors.md has the list."""
    if a.suffix == ".distcp":
        return len(trial.sound[a]) != len(trial.sound[b])
    if "world_size" in a.name:
        return True
    ranks = [path.parent.name.split("_")[2:] for path in (a, b)]
    stages = {rank[1] for rank in ranks if len(rank) > 1}
    return "-pp" in trial.case and len(stages) > 1


@pytest.mark.parametrize("trial", [case for case in CASES if case not in ALIKE], indirect=True)
def test_swapped_ranks_are_refused_or_put_right(trial):
    peers = [p for p in trial.shards if p.name.startswith(("model", "mp_rank", "__"))]
    pairs = [pair for pair in combinations(peers, 2) if can_tell_apart(*pair, trial)]
    assert pairs
    for a, b in trial.random.sample(pairs, min(len(pairs), ROUNDS)):
        a.write_bytes(trial.sound[b])
        b.write_bytes(trial.sound[a])
        trial.refusal_or_right_model(a, b)


def test_a_pickle_with_a_wrong_value_and_a_true_checksum_raises_only_refusals(trial):
    pickles = [p for p in trial.shards if p.name == ".metadata" or "model" in p.name]
    pickles += (p for p in trial.shards if p.name.endswith("_adapter.pt"))
    for _ in range(ROUNDS):
        path = trial.random.choice(pickles)
        edit_pickle(path, lambda data: with_another_value(data, trial.random))
        out, message = trial.convert()
        assert message or load_tensors(out).keys() >= expected(trial.case).keys()
        trial.repair(path)
