"""A family that exists only as a spec file, at TP=2 x PP=2.

Its Megatron model is written out here, and filled by slicing HF's tensors by hand.
"""

import json
from pathlib import Path

import pytest

from support.corpus import assert_same, load_tensors
from support.families import TINY
from unshard.arch import Link, Rule, UnshardError
from unshard.registry import check_spec, convert, get_spec, load_spec, to_megatron

pytestmark = pytest.mark.slow
FILE = Path(__file__).parents[1] / "stored" / "spec-v2" / "heron.yaml"
KINDS = ["wide", "narrow", "narrow", "wide"]
CONFIG = {
    "model_type": "heron",
    "vocab_size": 12,
    "hidden_size": 5,
    "cell_kinds": KINDS,
    "ear_config": {"turns": 3, "width": 4},
}


def hf_tensors():
    import torch

    shapes = {"body.lexicon": (12, 5), "speak": (12, 5), "body.scale": (5,), "body.crest": (2, 3)}
    shapes |= {f"body.ears.turns.{turn}.drum": (4, 3) for turn in range(3)}
    biases = {}
    for layer, kind in enumerate(KINDS):
        cell = f"body.cells.{layer}"
        rows = {f"{cell}.braid.beat_and_pitch": 6, f"{cell}.braid.tone": 8 if kind == "wide" else 6}
        shapes |= {f"{cell}.scale": (5,), f"{cell}.braid.out": (5, 10)}
        shapes |= {module: (count, 5) for module, count in rows.items()}
        biases |= {f"{module}.bias": (count,) for module, count in rows.items()}
    shapes = {f"{module}.weight": shape for module, shape in shapes.items()} | biases
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def shards(tp, pp):
    """Name in the rank's model -> each section's key in `torch_dist`, tensor and cut axis."""
    hf, found = hf_tensors(), {}

    def add(name, source, axis=None, key=None):
        found[f"{name}.weight"] = [(f"{key or name}.weight", hf[f"{source}.weight"], axis)]

    if pp == 0:
        add("lexicon", "body.lexicon", 0)
        add("crest", "body.crest")
        for turn in range(3):
            add(f"ears.coils.{turn}.drum", f"body.ears.turns.{turn}.drum", 0)
    else:
        add("trunk.last_scale", "body.scale")
        add("readout", "speak", 0)
    for local in range(2):
        layer = 2 * pp + local
        ring, key, cell = f"trunk.rings.{local}", f"trunk.rings.{layer}", f"body.cells.{layer}"
        add(f"{ring}.scale", f"{cell}.scale", key=f"{key}.scale")
        add(f"{ring}.braid.fan_in", f"{cell}.braid.out", 1, f"{key}.braid.fan_in")
        for kind in "weight", "bias":
            joined = hf[f"{cell}.braid.beat_and_pitch.{kind}"]
            sections = {
                "pitch": joined[[1, 2, 4, 5]],
                "tone": hf[f"{cell}.braid.tone.{kind}"],
                "beat": joined[[0, 3]],
            }
            found[f"{ring}.braid.fan_out.{kind}"] = [
                (f"{key}.braid.fan_out.{kind}.{name}", rows, 0) for name, rows in sections.items()
            ]
    return {
        name: [(key, t if axis is None else t.chunk(2, axis)[tp], axis) for key, t, axis in parts]
        for name, parts in found.items()
    }


def build(own):
    import torch

    model = torch.nn.Module()
    for name, parts in own.items():
        *path, leaf = name.split(".")
        module = model
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, torch.nn.Module())
            module = getattr(module, step)
        module.register_parameter(leaf, torch.nn.Parameter(torch.cat([t for _, t, _ in parts])))
    return model


def train(folder):
    import torch
    from megatron.core import dist_checkpointing, parallel_state

    from support import megatron
    from unshard.registry import iter_hf_weights, load_hf, save_hf

    megatron.init_parallel(tp=2, pp=2)
    tp = parallel_state.get_tensor_model_parallel_rank()
    pp = parallel_state.get_pipeline_model_parallel_rank()
    own, spec = shards(tp, pp), load_spec(FILE)
    model = build(own)
    (rank := folder / "ranks" / "iter_0000001" / f"mp_rank_{tp:02d}_{pp:03d}").mkdir(parents=True)
    torch.save({"model": model.state_dict()}, rank / "model_optim_rng.pt")
    state = {
        key: dist_checkpointing.ShardedTensor.from_rank_offsets(
            key,
            tensor.contiguous(),
            *(() if axis is None else [(axis, tp, 2)]),
            replica_id=tp if axis is None else 0,
        )
        for parts in own.values()
        for key, tensor, axis in parts
    }
    (folder / "dist").mkdir(exist_ok=True)
    dist_checkpointing.save({"model": state}, str(folder / "dist"))
    streamed = dict(iter_hf_weights(model, CONFIG, arch=spec))
    torch.testing.assert_close(streamed, hf_tensors(), rtol=0, atol=0)
    save_hf(model, CONFIG, folder / "live", arch=spec)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    load_hf(model, CONFIG, folder / "live", arch=spec)
    torch.testing.assert_close(model.state_dict(), build(own).state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    import support.megatron  # noqa: F401
    from support.ranks import run_ranks

    folder = tmp_path_factory.mktemp("heron")
    run_ranks(4, train, folder)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def assert_right(folder):
    assert_same(load_tensors(folder), {name: t.numpy() for name, t in hf_tensors().items()})


def test_a_running_model_exports_and_loads(trained):
    assert_right(trained / "live")


@pytest.mark.parametrize("form", ["ranks", "dist"])
def test_its_checkpoints_convert(trained, cli, out, form):
    cli("convert", trained / form, out, "--spec", FILE, "--hf-config", trained / "config.json")
    assert_right(out)


@pytest.mark.parametrize("producer", [None, "swift"])
def test_it_goes_to_megatron_and_back(trained, tmp_path, out, producer):
    to_megatron(trained / "live", tmp_path / "ckpt", arch=load_spec(FILE), producer=producer)
    assert (b"plait" in (tmp_path / "ckpt" / ".metadata").read_bytes()) == bool(producer)
    convert(tmp_path / "ckpt", out, arch=load_spec(FILE))
    assert_right(out)


class Uncut(Rule):
    """A plugin's rule that says where each row goes, and not how TP cuts them."""

    kind: str = "uncut"
    inner: Rule

    def links(self, scope):
        for link in self.inner.links(scope):
            yield Link(**link._asdict() | {"cut": None})


def uncut(spec, megatron, name=None):
    (rule,) = (rule for rule in spec.layer if rule.megatron == megatron)
    inner = rule.model_copy(update={"megatron": name or megatron})
    return spec.derive(spec.name, layer=(Uncut(megatron=megatron, inner=inner),))


def test_a_rule_with_no_cut_is_refused_where_shapes_cannot_prove_one(trained, out):
    spec = uncut(load_spec(FILE), "braid.fan_out")
    with pytest.raises(UnshardError, match=r"fan_out.*declares no cut"):
        convert(trained / "ranks", out, arch=spec, hf_config=trained / "config.json")
    assert not out.exists()


def test_a_rule_with_no_cut_converts_where_shapes_prove_one(trained, out):
    spec = uncut(load_spec(FILE), "braid.fan_in")
    convert(trained / "ranks", out, arch=spec, hf_config=trained / "config.json")
    assert_right(out)


def test_check_spec_refuses_a_spec_that_two_ranks_could_not_use():
    spec = uncut(get_spec("llama"), "self_attention.linear_qkv", "self_attention.mixed")
    with pytest.raises(UnshardError, match=r"mixed.*TP=2"):
        check_spec(spec, TINY["llama"])
