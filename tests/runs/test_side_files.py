"""The files beside the weights: the run's win, the base's fill in, and nothing else leaks."""

import json

import pytest

from support.corpus import CORPUS, copy_case, edit_json, read_json, snapshot
from support.folders import adapter_folder, model_folder, write_tokenizer
from unshard.registry import convert

SECRET = "dummy-secret"
ALWAYS = {"config.json", "model.safetensors", "unshard.json"}


def fill(folder, files):
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(value if isinstance(value, str) else json.dumps(value))


@pytest.fixture
def base(tmp_path):
    folder = model_folder(tmp_path / "base", eos_token_id=39)
    write_tokenizer(folder, 40)
    return folder


@pytest.fixture
def run(tmp_path):
    adapter_folder(tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def merged(run, base, out):
    """Merges with these further files, and returns the side files, with JSON parsed."""

    def merge(of_run=(), of_base=()):
        fill(run, dict(of_run))
        fill(base, dict(of_base))
        convert(run, out, base=base)
        files = {name: data for name, data in snapshot(out).items() if name not in ALWAYS}
        return {n: json.loads(d) if n.endswith(".json") else d.decode() for n, d in files.items()}

    return merge


def test_no_file_of_the_bases_tokenizer_stays_beside_the_runs(run, merged):
    write_tokenizer(run, 41, eos="<end>")
    old = {"merges.txt": "a b", "tekken.json": {}, "special_tokens_map.json": {"eos_token": "t1"}}
    files = merged(of_base=old)
    assert not files.keys() & old.keys()
    assert files["tokenizer.json"] == read_json(run / "tokenizer.json")
    assert files["generation_config.json"]["eos_token_id"] == [40, 39]


def test_settings_without_a_vocabulary_are_not_hidden_by_the_bases_older_file(merged):
    old = {"special_tokens_map.json": {"eos_token": "<eos>", "pad_token": {"content": "t2"}}}
    files = merged({"tokenizer_config.json": {"eos_token": "t7"}}, old)
    assert "special_tokens_map.json" not in files
    assert files["tokenizer_config.json"] == {"eos_token": "t7", "pad_token": "t2"}
    assert files["generation_config.json"]["eos_token_id"] == [7, 39]


def test_the_runs_tokenizer_wins_over_that_beside_the_given_config(base, tmp_path, out):
    ckpt = copy_case("fsdp-v1-llama", tmp_path) / "ckpt"
    write_tokenizer(ckpt / "huggingface", 41, eos="<own>")
    convert(ckpt, out, hf_config=base)
    assert read_json(out / "tokenizer_config.json") == {"eos_token": "<own>"}


def test_the_bases_generation_settings_do_not_hide_the_end_token_in_the_runs_config(base, out):
    fill(base, {"generation_config.json": {"eos_token_id": 39, "top_k": 5}})
    convert(model_folder(base.with_name("run"), eos_token_id=7), out, base=base)
    assert read_json(out / "generation_config.json") == {"eos_token_id": [39, 7], "top_k": 5}


def test_the_runs_tokenizer_replaces_that_in_the_destination_and_keeps_it_aside(run, base, out):
    write_tokenizer(run, 41, eos="<own>")
    out.mkdir()
    write_tokenizer(out, 30)
    fill(out, {"train.py": SECRET})
    report = convert(run, out, base=base)
    assert read_json(out / "tokenizer_config.json") == {"eos_token": "<own>"}
    assert read_json(out / "tokenizer_config.json.orig") == {"eos_token": "<eos>"}
    assert "train.py" not in report.files  # These are what --push uploads.


IN_SETTINGS, OWN_FILE = "tokenizer_config.json", "chat_template.jinja"


def template(place, text):
    return {place: text if place == OWN_FILE else {"chat_template": text}}


@pytest.mark.parametrize("runs", [IN_SETTINGS, OWN_FILE])
@pytest.mark.parametrize("bases", [IN_SETTINGS, OWN_FILE, "chat_template.json"])
def test_no_template_of_the_base_hides_the_runs(merged, runs, bases):
    written = json.dumps(merged(template(runs, "of the run"), template(bases, "of the base")))
    assert "of the run" in written
    assert "of the base" not in written


@pytest.mark.parametrize("bases", [IN_SETTINGS, OWN_FILE, "chat_template.json"])
def test_the_base_supplies_the_template_that_the_runs_tokenizer_lacks(run, merged, bases):
    write_tokenizer(run, 40)
    assert "of the base" in json.dumps(merged(of_base=template(bases, "of the base")))


def test_a_processor_keeps_its_own_template_while_the_tokenizers_is_unchanged(merged):
    of_base = template(IN_SETTINGS, "for text") | template("chat_template.json", "for images")
    files = merged(template(OWN_FILE, "for text"), of_base)
    assert files["chat_template.json"] == {"chat_template": "for images"}


def test_each_part_of_a_processor_is_the_runs_in_either_of_its_places(merged):
    nested = {"image_processor": {"size": 224}, "video_processor": {"fps": 2}, "tiles": 4}
    files = merged({"preprocessor_config.json": {"size": 448}}, {"processor_config.json": nested})
    assert files["preprocessor_config.json"] == {"size": 448}
    assert files["processor_config.json"] == {"video_processor": {"fps": 2}, "tiles": 4}


def test_the_bases_older_processor_file_does_not_contradict_the_runs(merged):
    of_base = {"preprocessor_config.json": {"size": 224}, "video_preprocessor_config.json": {}}
    files = merged({"processor_config.json": {"image_processor": {"size": 448}}}, of_base)
    assert "preprocessor_config.json" not in files
    assert "video_preprocessor_config.json" in files


def test_the_modules_of_an_embedding_model_come_along(cli, base, out):
    modules = [{"path": ""}, {"path": "1_Pooling"}, {"path": "head", "type": "own.Head"}]
    needed = {"modules.json": modules, "1_Pooling/config.json": {"pooling_mode": "lasttoken"}}
    needed |= {"head/config.json": {}, "head/model.safetensors": "weights", "own.py": ""}
    fill(base, needed | {"sentence_bert_config.json": {}, "head/notes.txt": SECRET})
    for flags in [], ["--overwrite"]:
        cli("convert", base, out, *flags)
    assert snapshot(out).keys() >= {*needed, "sentence_bert_config.json"}
    assert not (out / "head/notes.txt").exists()


def test_verls_folder_of_the_config_is_not_taken_for_a_second_tokenizer(out):
    convert(CORPUS / "megatron-ranks-mistral-critic-tp2/ckpt", out)
    assert not [name for name in snapshot(out) if "/" in name]


def test_only_the_code_and_data_that_the_model_needs_are_copied(base, out):
    fields = {"voices": "voices.npy", "data_path": "customers.jsonl"}
    edit_json(base / "config.json", auto_map={"AutoModel": "modeling_own.Own"}, **fields)
    edit_json(base / "tokenizer_config.json", auto_map={"AutoTokenizer": ["words.Words", None]})
    needed = {
        "modeling_own.py": "from .ops.fast import f\nfrom . import (\n a,\n b)\nconfig.voices",
        "words.py": "open('words.dat'); 'train.py'; '.env'; '../outside.txt'",
        **dict.fromkeys(("ops/fast.py", "ops/__init__.py", "a.py", "b.py"), ""),
        **dict.fromkeys(("words.dat", "voices.npy", "spk_dict.pt"), ""),
    }
    private = "train.py", "modeling_old.py", "customers.jsonl", "tokenizer_corpus.txt", ".env"
    fill(base, needed | dict.fromkeys([*private, "../outside.txt", "wandb_config.json"], SECRET))
    notes = convert(base, out).notes
    written = snapshot(out)
    assert written.keys() >= needed.keys()
    assert not [name for name, data in written.items() if SECRET.encode() in data]
    assert "auto_map" not in " ".join(notes)


def test_code_that_is_missing_is_named(base, out):
    edit_json(base / "config.json", auto_map={"AutoModel": "a.A", "AutoConfig": "b.B"})
    fill(base, {"a.py": "import os\nfrom .kernels import fast\n"})
    assert "needs b.py, kernels.py" in " ".join(convert(base, out).notes)


def test_a_licence_that_links_out_of_the_checkpoint_is_left_out(tmp_path, out):
    save = model_folder(tmp_path / "checkpoint-2")
    fill(tmp_path, {"notes.txt": SECRET})
    (save / "LICENSE").symlink_to("../notes.txt")
    assert "LICENSE is left out" in " ".join(convert(save, out).notes)
    assert not (out / "LICENSE").exists()


@pytest.mark.parametrize("linked", ["tokenizer", "tokenizer.json"])
def test_a_linked_tokenizer_counts_only_if_its_folder_is_given(cli, refused, base, out, linked):
    save = model_folder(base.with_name("save"))
    (save / linked).symlink_to(base if linked == "tokenizer" else base / linked)
    refused(save, words=("tokenizer.json", "a link"))
    cli("convert", save, out, "--hf-config", base)
    assert (out / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()


def test_a_linked_config_must_be_a_models(refused, tmp_path):
    save = model_folder(tmp_path / "save")
    fill(tmp_path, {"login.json": {"password": SECRET}})
    (save / "config.json").unlink()
    (save / "config.json").symlink_to(tmp_path / "login.json")
    refused(save, words="is a link")


def test_no_local_path_or_token_is_written(cli, base, out):
    cached = "/home/alice/.cache/hub/models--openai--clip/snapshots/0123"
    edit_json(base / "config.json", tower=cached, audio={"from": "/home/alice/whisper"})
    edit_json(base / "config.json", data="/My Drive/alice/set", store="s3://alice:key@bucket/x")
    edit_json(base / "config.json", auth_token="hf_alice")
    edit_json(base / "config.json", id2label={"0": "/people/person"})
    settings = {"name_or_path": "/home/alice/m", "tokenizer_file": "/home/alice/m/tokenizer.json"}
    edit_json(base / "tokenizer_config.json", **settings, token="hf_alice", sep_token="/a/b")
    fill(base, {"preprocessor_config.json": {"_name_or_path": "~/alice/m", "size": 3}})
    assert "'whisper'" in cli("convert", base, out).out
    assert not [name for name, data in snapshot(out).items() if b"alice" in data]
    config = read_json(out / "config.json")
    assert (config["tower"], config["id2label"]) == ("openai/clip", {"0": "/people/person"})
    assert read_json(out / "tokenizer_config.json") == {"eos_token": "<eos>", "sep_token": "/a/b"}
    cli("verify", out, "--source", base)


@pytest.mark.parametrize(
    ("recorded", "written"),
    [
        ("/home/alice/qwen", None),
        ("base", None),  # That folder is beside the run's.
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B"),
        ("/cache/models--Qwen--Qwen3-8B/snapshots/0123", "Qwen/Qwen3-8B"),
    ],
)
def test_an_adapter_names_its_base_by_a_hub_id_or_not_at_all(run, base, out, recorded, written):
    edit_json(run / "adapter_config.json", base_model_name_or_path=recorded)
    convert(run, out, lora="adapter", hf_config=base)
    assert read_json(out / "adapter_config.json")["base_model_name_or_path"] == written


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json", "modules.json"])
def test_a_file_that_is_cut_off_is_refused(refused, base, name):
    fill(base, {name: '[{"a": 1' if name == "modules.json" else '{"a": 1'})
    refused(base, words=(name, "not valid JSON"))


def test_added_tokens_without_rows_are_refused(refused, run, base):
    write_tokenizer(run, read_json(base / "config.json")["vocab_size"] + 1)
    refused(run, "--base", base, words=("added tokens", "--allow-mismatch"))


def test_verify_finds_side_files_that_disagree(cli, run, base, out):
    write_tokenizer(run, 41, eos="<end>")
    fill(run, {OWN_FILE: "of the run"})
    convert(run, out, base=base)
    source = "--source", run, "--base", base
    cli("verify", out, *source)
    edit_json(out / "generation_config.json", eos_token_id=39)
    assert "end token is 40" in cli("verify", out, "--against", out, status=1).out
    write_tokenizer(out, 40)
    fill(out, {OWN_FILE: "of the base"})
    said = cli("verify", out, *source, status=1).out
    assert all(words in said for words in ("lacks the run's <end>", "template", "stop at 40"))


def test_an_output_is_replaced_with_all_the_code_that_it_brought(base, tmp_path, out):
    edit_json(base / "config.json", auto_map={"AutoModel": "mine.Model"})
    fill(base, {"mine.py": "from .layers import block", "layers.py": "block = 1"})
    convert(base, out)
    convert(model_folder(tmp_path / "plain"), out, overwrite=True)
    assert set(snapshot(out)) == ALWAYS


def test_code_with_too_many_imports_is_refused(refused, base):
    edit_json(base / "config.json", auto_map={"AutoModel": "mine.Model"})
    fill(base, {"mine.py": f"from . import ({', '.join(f'a{n}' for n in range(10_001))})"})
    refused(base, words="relative imports")
