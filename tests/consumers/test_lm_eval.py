"""lm-eval scores a checkpoint through `load_model` as it scores the converted folder."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from consumers import trained
from consumers.trained import wide
from support.upstream import CACHE

PAGE = Path(__file__).parents[2] / "docs" / "without-converting.md"
TASK = """
task: hellaswag
dataset_path: json
dataset_kwargs: {data_files: {test: questions.json}}
test_split: test
output_type: loglikelihood
doc_to_text: question
doc_to_target: answer
metric_list: [{metric: perplexity, aggregation: perplexity, higher_is_better: false}]
"""
# The manual's example asks for a task by name, and this makes that name mean the local one.
BEFORE = """
import functools, sys
sys.path.append({site!r})
import lm_eval
from lm_eval.tasks import TaskManager
tasks = TaskManager(include_path="tasks", include_defaults=False)
lm_eval.simple_evaluate = functools.partial(lm_eval.simple_evaluate, task_manager=tasks)
"""
AFTER = """
usual = lm_eval.simple_evaluate(model=HFLM("model", device="cpu"), tasks=["hellaswag"])
print([found["results"]["hellaswag"]["perplexity,none"] for found in (scores, usual)])
"""


@pytest.fixture(scope="module")
def site():
    folder = CACHE / "lm-eval"
    if not folder.exists():
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"
        subprocess.run([*pip, "--target", folder, "lm-eval==0.4.13"], check=True)
    return folder


def test_the_manuals_example_gives_the_score_of_the_converted_model(cli, site, tmp_path):
    save = tmp_path / "run/global_step_100/actor"
    trained.fully_sharded(trained.transformers_model(wide("llama_bias")), save)
    tokenizer = trained.tokenizer()
    tokenizer.eos_token = "<image>"
    tokenizer.save_pretrained(save / "huggingface")
    cli("convert", save, tmp_path / "model")
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/local.yaml").write_text(TASK)
    rows = [{"question": f"w{n} w{n + 5} w9", "answer": f" w{2 * n}"} for n in range(3, 12)]
    (tmp_path / "questions.json").write_text(json.dumps(rows))
    (example,) = re.findall(r"(?ms)^```python\n(# Needs lm-eval.*?)^```", PAGE.read_text())
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", BEFORE.format(site=str(site)) + example + AFTER],
        cwd=tmp_path,
        env=os.environ | offline,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    direct, converted = json.loads(done.stdout.splitlines()[-1])
    assert direct == converted > 1
