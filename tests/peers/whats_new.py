"""Report what the newest release of each peer, trainer and transformers has that unshard lacks.

Families and settings are read from each package's source. For the keys, the newest bridges build a
tiny model of every family that the tests have a checkpoint of, and unshard must export it exactly.
The exit status is 1 if anything is reported.
"""

import argparse
import os
import re
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path

import yaml

from families_table import producer_of
from peers import stacks, upstream_source
from support import upstream
from support.corpus import folder_of, packed, read_json
from unshard.arch.megatron.settings import NEUTRAL
from unshard.arch.names import transformers
from unshard.arch.names.torchtitan import TORCHTITAN
from unshard.registry import iter_hf_weights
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


def hf_names_of(key, rewrites):
    """The names that a chain of rewrites gives one of a trainer's keys, in its first layer."""
    names = [key]
    for rewrite in rewrites:
        results = ((name, rewrite.apply(name)) for name in names)
        names = [new for name, made in results for new in ([name] if made is None else made)]
    return {name.replace("*", "0") for name in names}


def unknown_torchtitan_keys(newest):
    """Each model's keys are compared with the table of whichever class explains most of them."""
    unknown_models = []
    for model, pairs in upstream_source.torchtitan_keys(newest["torchtitan"]):
        saved = {own for _, own in pairs}
        unexplained = (
            saved - {own for hf, own in pairs if hf in hf_names_of(own, rewrites)}
            for rewrites in TORCHTITAN.classes.values()
        )
        keys = min(unexplained, key=len)
        if 2 * len(keys) > len(saved):
            unknown_models.append(model)
        else:
            yield f"torchtitan's {model}: keys that do not get the name that it gives them", keys
    yield "torchtitan: models whose names are unknown", unknown_models


def build_and_compare(peer, case):
    """Return why the peer cannot build a model, or why unshard does not agree with the peer."""
    from recording import cases, own_code
    from recording.__main__ import show_old_fields

    from peers import bridges, judging

    for stream in 1, 2:  # The peers print their progress.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    folder, live = case / "expected", read_json(case / "case.json").get("live") or {}
    settings, old_fields = live.get("settings", {}), live.get("old_config")
    if recorded := cases.CASES.get(case.name.removeprefix("peer-")):
        settings, old_fields = recorded.settings, recorded.old_fields
    try:
        own_code.install(folder)
        if old_fields:
            show_old_fields(old_fields)
        settings = {name: v for name, v in settings.items() if name != "sequence_parallel"}
        built = getattr(bridges, peer)(folder, **settings).fill()
    except Exception as error:
        return "peer", error_line(error)
    try:
        config = read_json(folder / "config.json")
        options = {"allow_mismatch": True} if live.get("allow_mismatch") else {}
        exported = dict(iter_hf_weights(built.models, config, **options))
        judging.assert_equal(exported, judging.read_folder(folder))
    except Exception as error:
        return "unshard", error_line(error)
    return None, ""


def error_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def is_whole_model(case):
    """Whether the running model holds the whole of the expected model, and generates text."""
    needs_base = "--base" in read_json(case / "case.json")["args"]
    return not needs_base and "embedding" not in case.name


def unknown_keys(only):
    """Let each newest bridge build one model of every family that it made a test checkpoint of."""
    names = [name for name in packed("peer-*", "vision-*", "text-*") if re.search(only, name)]
    for producer, stack in zip(("bridge", "swift"), stacks.bridges(*stacks.CURRENT)):
        cases = (folder_of(name) for name in names if producer_of(name) == producer)
        by_family = {
            spec_for(read_json(case / "expected" / "config.json")).name: case
            for case in filter(is_whole_model, cases)
        }
        faults = {"peer": [], "unshard": []}
        for family, case in by_family.items():
            ((whose, text),) = stack.run(build_and_compare, producer.title(), case)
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
            sections.append(unknown_keys(options.k))
        count = 0
        for title, items in (section for group in sections for section in group):
            if items := sorted(set(items)):
                print(f"\n{title} ({len(items)})", *items, sep="\n  ", flush=True)
                count += len(items)
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
