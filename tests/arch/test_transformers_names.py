"""Each generating class of transformers, from its names in memory to the Hub's."""

import contextlib
import io
import json
import re
import shutil
import warnings
from collections import defaultdict

import pytest

from support.corpus import load_tensors
from unshard.tools.cli import main

pytestmark = pytest.mark.slow

_TOWERS = "SiglipVisionModel", "Siglip2VisionModel", "CLIPVisionModel"
_STACKED = re.compile(r".*\.experts\.(gate_up|down)_proj")
_ONE_BY_ONE = re.compile(r".*\.experts\.\d+\..*")


def _bits(tensors):
    return {name: (t.shape, t.dtype, t.tobytes()) for name, t in tensors.items()}


def _hubs_form(model, saved):
    """What is on the Hub, where a model that was not loaded from there saves something else."""
    held = {name: t.numpy() for name, t in model.state_dict().items() if _STACKED.fullmatch(name)}
    if model.config.model_type.startswith(("qwen3_5_moe", "qwen4_exp", "qwen4_moe")):
        return {name: t for name, t in saved.items() if not _ONE_BY_ONE.fullmatch(name)} | held
    if model.config.model_type == "qwen3_vl_moe":
        return saved | {name: tensor.swapaxes(1, 2) for name, tensor in held.items()}
    for path, module in model.named_modules():
        if type(module).__name__ in _TOWERS:
            tower = re.compile(rf"^((?:.*\.)?{path.rpartition('.')[2]})\.(?!vision_model\.)")
            saved = {tower.sub(r"\1.vision_model.", name, count=1): t for name, t in saved.items()}
    return saved


def _converted(source, out):
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        status = main(["convert", str(source), str(out)])
    return None if status else _bits(load_tensors(out)), " ".join(said.getvalue().split())


def _outcome(model, folder):
    from safetensors.numpy import save_file

    from support.hf_models import as_arrays, save_alone

    try:
        model.save_pretrained(folder / "hub")
    except Exception:
        return None
    hubs = {name: t.copy() for name, t in _hubs_form(model, load_tensors(folder / "hub")).items()}
    written, said = _converted(save_alone(model.state_dict(), folder, model.config), folder / "a")
    if written is None:
        return f"refused: {said}"
    held = _bits(as_arrays(model.state_dict()))
    if "keep their names" in said and written != _bits(hubs):
        return "kept" if written.items() <= held.items() else "kept wrongly"
    if written != _bits(hubs):
        return "loads" if _loads_whole(model, folder / "a") else "wrong"
    if written.items() <= held.items():
        return "the Hub's"
    save_file(hubs, folder / "hub/model.safetensors")
    again, said = _converted(folder / "hub", folder / "b")
    return "the Hub's" if again == written else f"changed a second time: {said}"


def _loads_whole(model, folder):
    loaded, info = type(model).from_pretrained(folder, output_loading_info=True)
    same = (t.equal(loaded.state_dict()[name]) for name, t in model.state_dict().items())
    return not any(info.values()) and all(same)


def test_every_class_that_builds_gets_the_hubs_names(tmp_path):
    from support.any_model import generating_classes, tiny_model

    found = defaultdict(list)
    for kind in generating_classes():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if (model := tiny_model(kind)) and (outcome := _outcome(model, tmp_path / "model")):
                found[outcome].append(kind.__name__)
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
    right, count = len(found.pop("the Hub's")), sum(map(len, found.values()))
    print(f"{right} of {right + count} classes have the Hub's form. The others: {dict(found)}")
    assert set(found) <= {"kept", "loads"}, found
    assert right > 200
    assert right / (right + count) >= 0.95


def test_the_shipped_names_are_those_of_the_pinned_transformers():
    import derive_transformers

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        derived = json.loads(json.dumps(derive_transformers.derive()))
    shipped = json.loads(derive_transformers.DATA.read_text())
    advice = "run tools/dev/derive_transformers.py, and commit what it writes"
    assert derived["rewrites"] == shipped["rewrites"], advice
    assert derived["version"] == shipped["version"], advice
    # Some classes build only where a library such as timm is installed.
    both = derived["classes"].keys() & shipped["classes"].keys()
    assert len(both) > 0.95 * len(derived["classes"]), advice
    assert not [n for n in both if derived["classes"][n] != shipped["classes"][n]], advice


@pytest.mark.parametrize(
    "name", ["AfmoeForCausalLM", "Qwen3_5ForConditionalGeneration", "ViTForImageClassification"]
)
def test_so_are_the_shipped_tensors(name):
    import transformers

    import derive_tensor_names

    shipped = json.loads(derive_tensor_names.DATA.read_text())[name]
    advice = "run tools/dev/derive_tensor_names.py, and commit what it writes"
    assert derive_tensor_names.entry(getattr(transformers, name)) == shipped, advice
