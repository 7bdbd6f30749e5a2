"""`PYTHONPATH=tests:tools/dev python -m recording [NAME...]`

The peer builds each model, imports it and saves it. While it is in memory, every live export must
also equal the HF model, and every loader must fill it as the peer did.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

from peers.stacks import BRIDGE, BRIDGE_06, SWIFT

PACKED = Path(__file__).parents[3] / "tests" / "packed"
WRITERS = {
    BRIDGE: "Megatron-Bridge 0.8.0's import and save_megatron_model, on megatron-core 0.21.0",
    BRIDGE_06: "Megatron-Bridge 0.6.2's import and save_megatron_model, on megatron-core 0.19.2",
    SWIFT: "mcore-bridge 1.8.0's import, and dist_checkpointing.save with no run arguments, on "
    "megatron-core 0.21.0",
}
DROPPED_BY_BRIDGE = "llamanemotron-bridge", "nemotronvl-bridge"


def show_old_fields(old_fields):
    from transformers import AutoConfig

    load = AutoConfig.from_pretrained

    def loaded(*args, **kwargs):
        config = load(*args, **kwargs)
        vars(config.get_text_config()).update(old_fields)
        vars(config).setdefault("hidden_size", config.get_text_config().hidden_size)
        return config

    AutoConfig.from_pretrained = loaded


def _save_as_swift(model, folder):
    from megatron.core import dist_checkpointing, parallel_state

    metadata = {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        # Its Gemma 4 cannot be saved without this, which ms-swift itself does not set.
        **({"non_homogeneous_layers": True} if "gemma4" in str(folder) else {}),
    }
    (folder / "iter_0000001").mkdir(parents=True, exist_ok=True)
    state = {"model": model.sharded_state_dict(metadata=metadata)}
    dist_checkpointing.save(state, str(folder / "iter_0000001"))
    (folder / "latest_checkpointed_iteration.txt").write_text("1")


def record(peer, folder, settings, old_fields):
    from peers import bridges, judging

    from recording import own_code

    own_code.install(folder / "expected")
    if old_fields:
        show_old_fields(old_fields)
    hf = folder / "expected"
    built = getattr(bridges, peer.title())(hf, **settings).fill()
    if peer == "bridge":
        built.bridge.save_megatron_model(built.models, folder / "ckpt")
    else:
        _save_as_swift(built.models[0], folder / "ckpt")
    config = json.loads((hf / "config.json").read_text())
    arch, out = config["architectures"][0], folder.with_name("exported")
    judging.assert_exports(built.models, config, judging.read_folder(hf), out, arch)
    judging.assert_loads(built.models, config, hf, arch)


def _anonymous(member):
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def write_case(name, case, scratch):
    from recording.models import write

    folder, peer = scratch / f"peer-{name}", name.rpartition("-")[2]
    write(case.model, folder / "expected")
    stack = SWIFT if peer == "swift" else BRIDGE_06 if name in DROPPED_BY_BRIDGE else BRIDGE
    writer = WRITERS[stack]
    # It is read as the package is imported, so that takes a process of its own.
    os.environ["USE_MCORE_GDN"] = str(int("hfnet" not in name))
    stack = stack.plus(preload=("os",)) if "hfnet" in name else stack
    stack.run(record, peer, folder, case.settings, case.old_fields, **case.layout)
    about = {
        "written_by": f"{writer}; see tools/dev/recording",
        "args": ["--hf-config", "expected"],
        "exact": True,
    }
    (folder / "case.json").write_text(json.dumps(about, indent=2))
    for file in folder.rglob("run_config.yaml"):
        file.write_text(file.read_text().replace(f"{folder}/", ""))
    with tarfile.open(PACKED / f"{folder.name}.tar.xz", "w:xz", preset=9) as archive:
        archive.add(folder, folder.name, filter=_anonymous)


def main(names):
    from recording.cases import CASES

    for name in names or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                write_case(name, CASES[name], Path(scratch))
            except AssertionError as error:
                print(f"FAILED {name}\n{error}")
            else:
                print(f"wrote  {name}")


if __name__ == "__main__":
    main(sys.argv[1:])
