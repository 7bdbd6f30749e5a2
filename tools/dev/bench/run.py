"""Benchmark unshard beside `cp` and its peers, on checkpoints that this command makes (Linux).

Exit status: 0 all is well, 1 a target was missed, 2 a contender failed or gave a wrong answer.
At the tiny scale, which only exercises the harness, a missed target does not count.
"""

import argparse
import compileall
import json
import sys
from importlib import import_module
from pathlib import Path

from measure import measure
from models import CONFIGS
from report import describe, machine

TABLES = sorted(Path(__file__).parent.glob("*scenarios.py"))
# The large one goes last, because it may evict every other checkpoint.
SCENARIOS = sorted(
    (scenario for table in TABLES for scenario in import_module(table.stem).SCENARIOS),
    key=lambda scenario: scenario.name == "large",
)


def parse_arguments():
    names = [scenario.name for scenario in SCENARIOS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work",
        type=Path,
        default=Path(__file__).parents[3] / "build" / "bench",
        help="a folder of its own, on the disk to measure (default: build/bench)",
    )
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
    )
    parser.add_argument("--scale", choices=CONFIGS, default="full")
    parser.add_argument("--repeats", type=int, default=3, help="runs per median (default: 3)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every figure")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the warm runs")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def main():
    arguments = parse_arguments()
    work, done = arguments.work.resolve(), []
    work.mkdir(parents=True, exist_ok=True)
    # pip compiles what it installs, but a checkout may have no bytecode.
    for folder in ("arch", "converters", "registry", "tools"):
        compileall.compile_dir(Path(__file__).parents[3] / folder, quiet=1)
    results = {"machine": machine(work), "scale": arguments.scale, "scenarios": done}
    print(", ".join(f"{key}: {value}" for key, value in results["machine"].items()), end="\n\n")
    for scenario in SCENARIOS:
        if scenario.name in arguments.only:
            done.append(measure(scenario, work, arguments.scale, arguments.repeats))
            print(describe(done[-1]), flush=True)
            if arguments.json:  # After each scenario, so that an interrupted run keeps its figures.
                arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    if arguments.chart:
        from chart import draw  # matplotlib is needed for nothing else

        draw(results, arguments.chart)
    if any(result["errors"] for result in done):
        return 2
    missed = any(not target["met"] for result in done for target in result["targets"])
    return int(missed and arguments.scale == "full")


if __name__ == "__main__":
    sys.exit(main())
