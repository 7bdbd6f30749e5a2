"""The package as users get it: built, and installed away from the checkout, with no torch."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import pytest

from support.corpus import CASES, CORPUS, assert_converted, case_args, folder_of
from support.quantised import raw

ROOT = Path(__file__).parents[2]
FOLDERS = "arch", "converters", "registry", "tools"
pytestmark = pytest.mark.slow


def run(*command, **options):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=env, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    copy = tmp_path_factory.mktemp("repository")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for args in ("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "Copy"):
        run(*git, *args, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


def test_the_wheel_holds_every_source_file_under_one_namespace(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    packed = {name for name in packed if "/tensors/_kernel." not in name}
    sources = (
        p
        for name in FOLDERS
        for p in (ROOT / name).rglob("*")
        if p.suffix in (".py", ".typed", ".json", ".c", ".h")
        and not p.is_relative_to(ROOT / "tools" / "dev")
    )
    assert packed == {f"unshard/{path.relative_to(ROOT)}" for path in sources}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_converts_when_installed_without_torch(
    environment, wheel, repository, tmp_path, origin, monkeypatch
):
    compiled = origin == "wheel" and shutil.which("cc") is not None
    monkeypatch.setenv("CC", "false")  # The install from git finds no compiler that works.
    run(environment / "pip", "uninstall", "--yes", "unshard")
    run(environment / "pip", "install", wheel if origin == "wheel" else f"git+file://{repository}")
    assert "torch" not in run(environment / "pip", "list")
    for case in (
        "megatron-dist-qwen2-tied-tp2-pp2",
        "megatron-lora-ranks-tp2-pp2",
        "fsdp-v1-llama",
    ):
        source = CORPUS / case / "ckpt"
        run(environment / "unshard", "convert", source, case, *case_args(case), cwd=tmp_path)
        assert_converted(tmp_path / case, case)
    run(environment / "unshard", "to-megatron", case, "back", cwd=tmp_path)
    run(environment / "unshard", "verify", case, "--against", "back", cwd=tmp_path)
    ask = "from unshard.converters.tensors.compiled import library; print(library() is not None)"
    assert run(environment / "python", "-c", ask, cwd=tmp_path).strip() == str(compiled)
    int4 = folder_of("quantised-int4-deepseekv3")
    run(
        environment / "unshard",
        "convert",
        int4 / "source",
        "int4",
        "--quantize",
        "int4",
        cwd=tmp_path,
    )
    assert raw(tmp_path / "int4") == raw(int4 / "quantised")


def test_converting_imports_nothing_slow(tmp_path):
    runs = [
        [
            "convert",
            str(CORPUS / case / "ckpt"),
            str(tmp_path / case),
            *case_args(case),
            "--dtype",
            "bfloat16",
        ]
        for case in CASES
    ]
    script = f"""
import sys
from unshard.tools.cli import main
assert "numpy" not in sys.modules and "pydantic" not in sys.modules
assert not any(map(main, {runs}))
slow = "torch", "transformers", "megatron", "huggingface_hub", "ml_dtypes", "rich"
print([name for name in slow if name in sys.modules])
"""
    assert run(sys.executable, "-c", script).splitlines()[-1] == "[]"


def test_transformers_4_reproduces_the_trainers_logits(cli, tmp_path):
    old = tmp_path / "transformers-4"
    packages = "transformers==4.57.*", "tokenizers==0.22.*", "huggingface_hub<1"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-compile",
        "--target",
        old,
        *packages,
    )
    run(sys.executable, "-m", "pip", "install", "--target", old, "requests")
    for case in CASES:
        cli("convert", CORPUS / case / "ckpt", tmp_path / case, *case_args(case))
    script = f"""
import sys
sys.path.insert(0, {str(old)!r})
import torch, transformers
from safetensors.torch import load_file
assert transformers.__version__.startswith("4.")
for case in {CASES}:
    name = transformers.AutoConfig.from_pretrained(case).architectures[0]
    kind = getattr(transformers, name)
    model, info = kind.from_pretrained(case, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), (case, info)
    probe = load_file(f"{CORPUS}/{{case}}/probe.safetensors")
    print(float((model(probe["input_ids"]).logits - probe["logits"]).abs().max()))
"""
    gaps = [float(line) for line in run(sys.executable, "-c", script, cwd=tmp_path).split()]
    assert len(gaps) == len(CASES)
    assert max(gaps) < 1e-3


def test_every_dependency_is_imported():
    source = "".join(p.read_text() for name in FOLDERS for p in (ROOT / name).rglob("*.py"))
    imported = set(re.findall(r"(?m)^ *(?:from|import) (\w+)", source))
    providers = packages_distributions()
    used = {name.lower() for module in imported for name in providers.get(module, ())}
    needed = {re.match(r"[\w-]+", line)[0] for line in requires("unshard") if "extra" not in line}
    assert needed and needed <= used
