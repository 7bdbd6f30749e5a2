"""Coverage-guided fuzzing of the file readers. It needs `pip install atheris`.

    python tests/fuzz/fuzz.py FOLDER -max_total_time=600

FOLDER keeps the inputs that reached new code, for the next run. The other arguments are
libFuzzer's. Given a file in place of a folder, it runs that input once.
"""

import sys
from contextlib import suppress
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))
with atheris.instrument_imports(include=["unshard"]):
    import targets

    from support.damage import with_another_value

SEEDS = targets.seeds()
FLAGS = "-max_len=65536", "-timeout=60", "-entropic_scale_per_exec_time=1", "-print_final_stats=1"


def mutate(data, most, seed):
    """Changed bytes seldom leave a pickle whole, so half of the changes are to its values."""
    random = Random(seed)
    if random.random() < 0.05:
        # Left alone, libFuzzer stays with a few of the targets.
        data = random.choice(SEEDS)
    if random.random() < 0.5:
        with suppress(ValueError, IndexError):
            return (data[:1] + with_another_value(data[1:], random))[:most]
    return data[:1] + atheris.Mutate(data[1:] or b".", most - 1)


def main():
    program, inputs, *flags = sys.argv
    if not Path(inputs).is_file():
        Path(inputs).mkdir(parents=True, exist_ok=True)
        for seed in SEEDS:
            Path(inputs, f"seed-{seed[0]}").write_bytes(seed)
    with TemporaryDirectory() as scratch:
        atheris.Setup(
            [program, inputs, *FLAGS, *flags],
            lambda data: targets.run(data, Path(scratch)),
            custom_mutator=mutate,
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
