"""Damaged checkpoints are refused by name, before anything is written."""

import copy
import os
import pickle

import pytest

from support.corpus import CORPUS, assert_converted, copy_case, edit_json, read_json
from support.damage import edit_pickle

DIST = "megatron-dist-qwen2-tied-tp2-pp2"
EMBEDDING = "embedding.word_embeddings.weight"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 9000\n"
SHARDS = [
    (DIST, "dist_ckpt/__1_0.distcp"),
    (DIST, "dist_ckpt/.metadata"),
    ("fsdp-v1-llama", "model_world_size_2_rank_1.pt"),
    ("verl-legacy-qwen2-tied-tp2", "model/mp_rank_01/model.pt"),
]


@pytest.fixture
def dist(tmp_path):
    return copy_case(DIST, tmp_path) / "ckpt/dist_ckpt"


def edit_metadata(folder, change):
    """Through torch's own classes."""
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def repoint(folder, old, new):
    def change(metadata):
        for place in metadata.storage_data.values():
            place.relative_path = new if place.relative_path == old else place.relative_path

    edit_metadata(folder, change)


@pytest.mark.parametrize(("case", "name"), SHARDS)
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: os.truncate(path, path.stat().st_size // 2), "again"),
        (lambda path: path.write_bytes(bytes(path.stat().st_size)), "damaged"),
        (lambda path: path.write_text(LFS), "git lfs pull"),
        (lambda path: (path.unlink(), path.mkdir()), "not a regular file"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
        (lambda path: (path.unlink(), path.symlink_to("gone")), "is missing"),
        (lambda path: (path.unlink(), path.symlink_to(path.name)), "cannot be opened"),
    ],
    ids=["cut", "zeros", "lfs", "folder", "pipe", "dangling", "loop"],
)
def test_a_bad_shard_is_named(refused, tmp_path, case, name, damage, words):
    folder = copy_case(case, tmp_path) / "ckpt"
    damage(folder / name)
    assert words in refused(folder, words=str(folder / name)).rpartition(name)[2]


@pytest.mark.parametrize(
    ("case", "name", "words"),
    [
        (DIST, "dist_ckpt/__1_0.distcp", ["__1_0.distcp", "is missing"]),
        (DIST, "dist_ckpt/.metadata", [".metadata", "never finished"]),
        (DIST, "dist_ckpt/metadata.json", ["metadata.json", "never finished"]),
        ("megatron-dist-qwen3-verl09", "model/dist_ckpt/metadata.json", "never finished"),
        ("fsdp-v1-llama", "model_world_size_2_rank_1.pt", "model_world_size_2_rank_1.pt"),
        ("verl-legacy-llama-tp2-pp2-vpp2", "model/mp_rank_01_000/model.pt", "TP 1 of stage 0"),
        ("verl-legacy-qwen2-tied-tp2", "model/mp_rank_00/model.pt", "TP 0 of stage 0"),
        ("verl-legacy-qwen2-tied-tp2", "model/mp_rank_01/model.pt", "mp_rank_01"),
        ("megatron-ranks-mistral-critic-tp2", "model/mp_rank_01/model.pt", "mp_rank_01"),
    ],
)
def test_a_missing_file_is_named(refused, tmp_path, case, name, words):
    folder = copy_case(case, tmp_path) / "ckpt"
    (folder / name).unlink()
    refused(folder, words=words)


def test_empty_rank_folders_that_loading_left_are_ignored(cli, out, tmp_path):
    folder = copy_case("verl-legacy-qwen2-tied-tp2", tmp_path) / "ckpt"
    for name in "mp_rank_02", "mp_rank_03", "mp_rank_00_001":
        (folder / "model" / name).mkdir()
    cli("convert", folder, out)
    assert_converted(out, "verl-legacy-qwen2-tied-tp2")


def test_every_bad_shard_is_named_at_once(refused, dist):
    (dist / "__0_0.distcp").unlink()
    os.truncate(dist / "__3_1.distcp", 100)
    refused(dist, words=["__0_0.distcp: the file is missing", "__3_1.distcp: the file is trunc"])


def test_a_damaged_base_is_not_listed_as_a_second_checkpoint(refused, tmp_path):
    folder = copy_case("megatron-lora-ranks-tp2-pp2", tmp_path) / "ckpt"
    os.truncate(folder / "dist_ckpt/.metadata", 100)
    refused(folder, words=[".metadata", "cut short"])


def test_a_flipped_bit_in_an_archives_pickle_fails_its_checksum(refused, tmp_path):
    path = copy_case("fsdp-v1-llama", tmp_path) / "ckpt/model_world_size_2_rank_0.pt"
    path.write_bytes(path.read_bytes().replace(b"layers.0.", b"layers.1.", 1))
    refused(path.parent, words=[path.name, "fails its checksum"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda chunks: chunks.pop(), "chunks leave holes"),
        (lambda chunks: chunks.append(copy.copy(chunks[0])), "chunks overlap"),
        (lambda chunks: chunks.__setitem__(0, chunks[1]), "overlap and leave holes"),
        (lambda chunks: setattr(chunks[0], "offsets", (1, 0)), "overlap and leave holes"),
        (lambda chunks: setattr(chunks[0], "offsets", (10**6, 0)), "overlap and leave holes"),
        (lambda chunks: setattr(chunks[0], "offsets", (-1, 0)), "record is damaged"),
    ],
)
def test_chunks_must_fill_their_tensor_once(refused, dist, change, words):
    edit_metadata(dist, lambda metadata: change(metadata.state_dict_metadata[EMBEDDING].chunks))
    refused(dist, words=[EMBEDDING, words])


@pytest.mark.slow
def test_two_chunks_cannot_share_their_bytes(refused, dist):
    def change(metadata):
        first, second = (index for index in metadata.storage_data if index.fqn == EMBEDDING)
        metadata.storage_data[first] = metadata.storage_data[second]

    edit_metadata(dist, change)
    refused(dist, words="the same bytes")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["../moved", "sub/../../moved", "{}/moved", "link/moved", "a\0"])
def test_metadata_cannot_point_outside_the_checkpoint(refused, dist, name):
    (dist / "__1_0.distcp").rename(dist.parent / "moved")
    (dist / "sub").mkdir()
    (dist / "link").symlink_to("..")
    repoint(dist, "__1_0.distcp", name.format(dist.parent))
    refused(dist, words=[".metadata", "outside the checkpoint"])


def test_an_index_cannot_point_outside_its_model(cli, out):
    cli("convert", CORPUS / DIST / "ckpt", out, "--max-shard-size", "10KB")
    index = out / "model.safetensors.index.json"
    edit_json(
        index, weight_map={k: f"../out/{v}" for k, v in read_json(index)["weight_map"].items()}
    )
    message = cli("verify", out, "--against", CORPUS / DIST / "expected", status=2).err
    assert "outside the checkpoint" in message


def test_shards_may_be_links_as_in_hugging_faces_cache(cli, out, dist, tmp_path):
    for path in list(dist.iterdir()):
        path.symlink_to(path.rename(tmp_path / f"blob{path.name}"))
    cli("convert", dist, out)
    assert_converted(out, DIST)


@pytest.mark.slow
def test_metadata_cannot_have_another_file_pruned(cli, out, dist):
    def change(metadata):
        place = next(p for index, p in metadata.storage_data.items() if "_extra_state" in index.fqn)
        place.relative_path = "notes.txt"

    (dist / "notes.txt").write_text("mine")
    edit_metadata(dist, change)
    cli("convert", dist, out)
    cli("prune", dist, "--converted", out, "--yes")
    assert [path.name for path in dist.iterdir()] == ["notes.txt"]


@pytest.mark.slow
def test_optimizer_state_in_a_distributed_checkpoint_is_not_read(cli, out, tmp_path):
    case = copy_case("megatron-dist-llama-padded-run", tmp_path)
    folder = case / "ckpt/iter_0000010"
    stored = pickle.loads((folder / ".metadata").read_bytes()).storage_data
    places = [place for index, place in stored.items() if "optimizer" in index.fqn]
    assert places
    for place in places:
        with open(folder / place.relative_path, "r+b") as file:
            file.seek(place.offset)
            file.write(b"\xff" * place.length)
    cli("convert", folder, out, "--hf-config", case / "hf")
    assert_converted(out, case.name)


def test_control_characters_and_markup_in_names_stay_text(cli, refused, dist):
    old, new = b"decoder.final_layernorm.weight", b"\x1b]0;x\x07\r\n[red]\xe2\x80\xae[/b]".ljust(30)
    edit_pickle(dist / ".metadata", lambda data: data.replace(old, new))
    shown = cli("inspect", dist, status=None)
    for output in refused(dist), shown.out + shown.err:
        assert r"\x1b]0;x\x07\r\n[red]\u202e[/b]" in output
        assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(cli, out, dist, encoding):
    config = dist.parent / "huggingface/config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode(encoding))
    cli("convert", dist, out)
    assert_converted(out, DIST)


@pytest.mark.parametrize("name", ["huggingface/config.json", "dist_ckpt/metadata.json"])
@pytest.mark.parametrize("data", [b"", b'{"a": 1', b"[]", b'{"a": "\xe9"}', LFS.encode()])
def test_a_bad_json_file_is_named(refused, dist, name, data):
    (dist.parent / name).write_bytes(data)
    refused(dist, words=str(dist.parent / name))


@pytest.mark.parametrize("value", ["[", "!!int ''", "!!bool x", "!!timestamp x", "*x", "{[]: 1}"])
def test_a_bad_run_config_is_named(refused, dist, value):
    (dist / "run_config.yaml").write_text(f"model: {value}")
    refused(dist, words=["run_config.yaml", "not valid YAML"])


def test_an_exponent_in_a_run_config_is_a_number(cli, refused, out, dist):
    epsilon = read_json(dist.parent / "huggingface/config.json")["rms_norm_eps"]
    (dist / "run_config.yaml").write_text("model: {layernorm_epsilon: 1e-3}")
    refused(dist, words="0.001")
    (dist / "run_config.yaml").write_text(f"model: {{layernorm_epsilon: {epsilon:.0e}}}")
    cli("convert", dist, out)
    assert_converted(out, DIST)
