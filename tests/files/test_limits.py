"""Input past a limit is refused for a small, fixed cost."""

import gc
import os
import pickle
import struct
import tracemalloc

import pytest

from support.corpus import copy_case
from support.damage import edit_pickle, text
from unshard.arch import Direct, Scope, Stack, UnshardError
from unshard.converters.files import pickles, yaml_files
from unshard.converters.files.safetensors import read_header

DIST = "megatron-dist-qwen2-tied-tp2-pp2"
MB = 1 << 20


@pytest.fixture
def dist(tmp_path):
    return copy_case(DIST, tmp_path) / "ckpt/dist_ckpt"


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * MB


BOMBS = {
    "marks": (b"(" * MB, "nests deeper than 200"),
    "tuples": (b"N" + b"\x85" * MB + b".", "nests deeper than 200"),
    "lists": (b"]" * 50_000 + b"a" * 49_999 + b".", "nests deeper than 200"),
    "dicts": (b"}K\0" * 50_000 + b"N" + b"s" * 50_000 + b".", "nests deeper than 200"),
    "memo": (b"Nr\xff\xff\xff\x7f.", "damaged"),
    "bytes": (b"\x8e" + struct.pack("<Q", 1 << 40) + b".", "damaged"),
    "bytearray": (b"\x96" + struct.pack("<Q", 1 << 33) + b".", "damaged"),
    "string": (b"X\xff\xff\xff\xff.", "damaged"),
    "number": (b"\x8b" + struct.pack("<I", MB) + b"\x7f" * MB + b".", "damaged"),
    "call": (b"cbuiltins\nbytearray\n\x8a\x06\0\0\0\0\0\x01\x85R.", "damaged"),
    "shared key": (b"}N" + b"".join(b"\x94h%c\x86" % n for n in range(100)) + b"Ns.", "damaged"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_pickle_bomb_is_refused(refused, dist, little_memory, name):
    data, words = BOMBS[name]
    (dist / ".metadata").write_bytes(b"\x80\x04" + data)
    assert words in refused(dist).partition(".metadata: ")[2]
    assert gc.isenabled()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "repeated", "words"),
    [(b"", b"N" * 1000, "1,000,000 open items"), (b"]", b"(" + b"N" * 1000 + b"e", "2,000,000")],
    ids=["stack", "list"],
)
def test_a_flood_of_items_is_refused(start, repeated, words):
    with pytest.raises(UnshardError, match=words):
        pickles.loads(start + repeated * 20_000 + b".")


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("dist_ckpt/.metadata", "2,147,483,648"),
        ("huggingface/config.json", "104,857,600"),
        ("run_config.yaml", "262,144"),
    ],
)
def test_a_huge_file_is_refused_unread(refused, dist, little_memory, name, limit):
    (dist.parent / name).touch()
    os.truncate(dist.parent / name, 1 << 33)
    refused(dist, words=[name, limit])


@pytest.mark.parametrize(("count", "size"), [(1 << 40, 46), (1, 1 << 32)])
def test_a_huge_zip_directory_is_refused_unread(refused, dist, little_memory, count, size):
    with open(dist / "common.pt", "wb") as file:
        file.write(b"PK\x03\x04")
        end = file.seek(1 << 33)
        file.write(struct.pack("<4s28xQQQ", b"PK\x06\x06", count, size, 4))
        file.write(struct.pack("<4s4xQ4x4s18x", b"PK\x06\x07", end, b"PK\x05\x06"))
    refused(dist, words=["common.pt", "zip directory", "limits"])


def test_a_huge_safetensors_header_is_refused_unread(tmp_path, little_memory):
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", 1 << 32))
    os.truncate(tmp_path / "model.safetensors", 1 << 33)
    with pytest.raises(UnshardError, match="not a safetensors file"):
        read_header(tmp_path / "model.safetensors")


def test_a_pickle_of_too_many_steps_is_refused(monkeypatch):
    monkeypatch.setattr(pickles, "MOST_STEPS", 20_000)
    assert pickles.loads(b"N0" * 3_000 + b"K\x07.") == 7
    with pytest.raises(UnshardError, match="over 20,000 steps"):
        pickles.loads(b"N0" * 11_000 + b"K\x07.")


def test_a_state_dict_of_too_many_tensors_is_refused(monkeypatch):
    monkeypatch.setattr(pickles, "MOST_ITEMS", 1500)
    assert len(pickles.loads(pickle.dumps(dict.fromkeys(map(str, range(1500)))))) == 1500
    with pytest.raises(UnshardError, match="tensors or other items"):
        pickles.loads(pickle.dumps(dict.fromkeys(map(str, range(1501)))))


def test_a_huge_name_is_refused(refused, tmp_path):
    path = copy_case("verl-legacy-qwen2-tied-tp2", tmp_path) / "ckpt/model/mp_rank_00/model.pt"
    edit_pickle(path, lambda data: data.replace(text("model.norm.weight"), text("x" * MB)))
    assert len(refused(path, words=[str(path), "damaged"])) < 1000


def test_stages_that_share_one_dict_are_counted(refused, tmp_path, little_memory):
    path = copy_case("verl-legacy-qwen2-tied-tp2", tmp_path) / "ckpt/model/mp_rank_00/model.pt"
    edit_pickle(path, lambda _: pickle.dumps([dict.fromkeys(map(str, range(2000)))] * 2000))
    refused(path, words="500,000 tensors")


@pytest.mark.slow
def test_tensors_that_share_their_chunks_are_counted(refused, dist):
    metadata = pickle.loads((dist / ".metadata").read_bytes())
    entry = metadata.state_dict_metadata["embedding.word_embeddings.weight"]
    entry.chunks *= 5000
    metadata.state_dict_metadata |= {f"copy_{number}": entry for number in range(10_000)}
    (dist / ".metadata").write_bytes(pickle.dumps(metadata))
    refused(dist, words="chunks, but places only")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "words"), [((2000, 60_000, 1, 1), "500,000 tensors"), ((9000, 1, 1, 1), "layers;")]
)
def test_stacked_layers_and_experts_are_counted(refused, dist, shape, words):
    metadata = pickle.loads((dist / ".metadata").read_bytes())
    entry = metadata.state_dict_metadata.pop("embedding.word_embeddings.weight")
    del entry.chunks[1:]
    entry.size, entry.chunks[0].sizes, entry.chunks[0].offsets = shape, shape, (0, 0, 0, 0)
    metadata.state_dict_metadata["decoder.layers.mlp.experts.experts.linear_fc2.weight"] = entry
    (dist / ".metadata").write_bytes(pickle.dumps(metadata))
    refused(dist, words=["linear_fc2.weight", words])


@pytest.mark.parametrize("items", ["[]," * 210_000, "0," * 410_000], ids=["lists", "numbers"])
def test_a_config_of_too_many_items_is_refused_unparsed(refused, dist, little_memory, items):
    config = dist.parent / "huggingface/config.json"
    config.write_text('{"a": [' + items + "0]," + config.read_text()[1:])
    refused(dist, words=[str(config), "over 400,000 items"])


def test_large_metadata_that_lists_no_chunks_is_refused_unread(refused, dist):
    (dist / ".metadata").write_bytes(b"")
    os.truncate(dist / ".metadata", 1 << 30)
    refused(dist, words="the limit is 134,217,728")


def test_nested_stacks_are_counted_together():
    rule = Direct(megatron="s", hf="s", shape=("layer + 1",))
    for _ in range(3):
        rule = Stack(megatron="stack", hf="stack", count=70, rules=(rule,))
    with pytest.raises(UnshardError, match="over 100,000 layers and tensors"):
        list(rule.links(Scope({}, {})))


@pytest.mark.parametrize("depth", [101, 600, 100_000])
def test_deep_json_is_refused(refused, dist, depth):
    config = dist.parent / "huggingface/config.json"
    config.write_text('{"a": ' + "[" * depth + "]" * depth + "," + config.read_text()[1:])
    refused(dist, words=str(config))


@pytest.mark.slow
def test_deep_yaml_is_refused(refused, dist):
    (dist / "run_config.yaml").write_text("a:\n" + "- " * 2000)
    refused(dist, words="run_config.yaml")


def test_yaml_merges_cannot_grow_a_mapping_without_end(refused, dist, monkeypatch):
    monkeypatch.setattr(yaml_files, "_MOST_MERGED", 20)
    lines = (f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}], k{n}: 1}}" for n in range(50))
    (dist / "run_config.yaml").write_text("\n".join(["a0: &a0 {k: 1}", *lines]))
    refused(dist, words=["run_config.yaml", "over 20 keys"])
