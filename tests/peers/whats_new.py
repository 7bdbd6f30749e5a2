"""Report what the newest release of each peer, trainer and transformers has that unshard lacks.

Families and settings are read from each package's source. For the keys, the newest bridges build a
tiny model of every family that the tests have a checkpoint of, and unshard must export and load it.
The exit status is 1 if anything is reported.
"""

import argparse
import re
import sys
import tempfile
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path

import yaml

from families_table import producer_of
from peers import stacks, upstream_source
from support import upstream
from support.corpus import folder_of, packed, read_json
from unshard.arch.megatron.settings import NEUTRAL
from unshard.arch.names import transformers
from unshard.registry.lookup import find_spec, spec_for

OTHERS = "mbridge", "verl", "ms-swift", "torchtitan", "transformers", "peft"
FAMILIES = {
    "megatron-bridge": upstream_source.bridge_families,
    "mcore-bridge": upstream_source.swift_families,
    "mbridge": upstream_source.mbridge_families,
    "verl": upstream_source.verl_families,
}
SETTINGS = {
    "megatron-bridge": "megatron/bridge/models/**/*.py",
    "mcore-bridge": "mcore_bridge/config/*.py",
    "peft": "peft/tuners/lora/config.py",
}
CLASSED = Path(__file__).parents[1] / "configs" / "megatron_fields.yaml"


def unknown_families(newest):
    for package, families_in in FAMILIES.items():
        families = dict.fromkeys(families_in(newest[package]))
        yield (
            f"{package}: families with no spec",
            [names[0] for names in families if names and not any(map(find_spec, names))],
        )
    classes = dict.fromkeys(upstream_source.generating_classes(newest["transformers"]))
    yield (
        "transformers: classes whose names on the Hub are unknown",
        [name for name in classes if not (transformers.facts(name, None) or find_spec(name))],
    )


def unknown_settings(newest, tested):
    """Every field of megatron-core must have a meaning. Of the other packages, new fields count."""
    known = set(NEUTRAL).union(*yaml.safe_load(CLASSED.read_text()).values())
    fields = upstream_source.core_fields(newest["megatron-core"])
    yield f"megatron-core: settings that {CLASSED.name} lacks", fields - known
    for package, glob in SETTINGS.items():
        new, old = (upstream_source.config_fields(at[package], glob) for at in (newest, tested))
        yield f"{package}: settings that the tested release lacks", new - old - known


def unknown_torchtitan_keys(newest):
    """A piece of a key is unknown if HF's key lacks it, and unshard's table never mentions it."""
    ours = files("unshard.arch.names").joinpath("torchtitan.py").read_text()
    words = set(re.findall(r"[a-z0-9]+", ours.lower()))
    for model, pairs in upstream_source.torchtitan_keys(newest["torchtitan"]):
        yield (
            f"torchtitan's {model}: keys with unknown parts",
            [
                own
                for hf, own in pairs
                if set(re.findall(r"[a-z]{2,}\d*", own)) - words - set(re.findall(r"[a-z0-9]+", hf))
            ],
        )


def build_and_compare(peer, folder, out):
    """Return why the peer cannot build a model, or why unshard does not agree with the peer."""
    from peers import bridges, judging

    try:
        built = getattr(bridges, peer)(folder).fill()
    except Exception as error:
        return "peer", error_line(error)
    try:
        arch = built.config.architectures[0]
        judging.assert_exports(built.models, built.config, judging.read_folder(folder), out, arch)
        judging.assert_loads(built.models, built.config, folder, arch)
    except Exception as error:
        return "unshard", error_line(error)
    return None, ""


def error_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def unknown_keys(scratch, only):
    """Let each newest bridge build one model of every family that it made a test checkpoint of."""
    for producer, stack in zip(("bridge", "swift"), stacks.bridges(*stacks.CURRENT)):
        cases = [case for case in packed("peer-*", "vision-*", "text-*") if re.search(only, case)]
        folders = [folder_of(case) / "expected" for case in cases if producer_of(case) == producer]
        faults = {"peer": [], "unshard": []}
        by_family = {spec_for(read_json(f / "config.json")).name: f for f in folders}
        for family, folder in by_family.items():
            out = scratch / f"{producer}-{family}"
            ((whose, text),) = stack.run(build_and_compare, producer.title(), folder, out)
            if whose:
                faults[whose].append(f"{family}: {text}")
        print(
            f"\n{producer} built {len(by_family) - len(faults['peer'])} of {len(by_family)} models."
        )
        for line in faults["peer"]:
            print(f"  not built: {line}")
        yield f"{producer}: models whose keys or settings unshard disagrees with", faults["unshard"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="build no models")
    parser.add_argument("-k", default="", metavar="PATTERN", help="build only the matching cases")
    options = parser.parse_args()
    bridges = upstream.unpacked(*stacks.BRIDGE.folders[0])
    tested = dict.fromkeys(stacks.CURRENT, bridges) | {
        "peft": Path(distribution("peft").locate_file(""))
    }
    with tempfile.TemporaryDirectory() as scratch:
        upstream.CACHE = Path(scratch)  # A cached folder may no longer be the newest.
        newest = dict.fromkeys(
            stacks.CURRENT, upstream.unpacked(*stacks.ANY_PYTHON, *stacks.CURRENT)
        )
        newest |= dict.fromkeys(OTHERS, upstream.unpacked(*stacks.ANY_PYTHON, *OTHERS))
        for package, folder in newest.items():
            pinned = (
                f" (the tests use {stacks.CURRENT[package]})" if package in stacks.CURRENT else ""
            )
            print(f"{package} {upstream_source.versions(folder)[package]}{pinned}")
        sections = [unknown_families(newest), unknown_settings(newest, tested)]
        sections.append(unknown_torchtitan_keys(newest))
        if not options.quick:
            sections.append(unknown_keys(Path(scratch), options.k))
        count = 0
        for title, items in (section for group in sections for section in group):
            if items := sorted(set(items)):
                print(f"\n{title} ({len(items)})", *items, sep="\n  ", flush=True)
                count += len(items)
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
