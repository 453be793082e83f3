"""`mmlu` against lm-evaluation-harness's own task definition, on local files."""

import json
import os
import subprocess
import sys
from importlib import util
from pathlib import Path

import numpy as np
import pytest

import permsnr_jax as ps
from permsnr_jax.models.sources import locate
from tests.support import published

HARNESS = """
import json, sys, lm_eval, lm_eval.tasks, numpy as np
model, folder, shots, *names = sys.argv[1:]
found = lm_eval.simple_evaluate(
    "hf", {"pretrained": model, "dtype": "float32"}, tasks=names, num_fewshot=int(shots),
    device="cpu", batch_size=4, bootstrap_iters=0,
    task_manager=lm_eval.tasks.TaskManager(include_path=folder, include_defaults=False),
)
samples = [sample for name in names for sample in found["samples"][name]]
scores = {s["arguments"][0][0]: [r[0] for r in s["filtered_resps"]] for s in samples}
json.dump([scores, np.mean([s["acc"] for s in samples])], open(folder + "/found.json", "w"))
"""


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "shots"),
    [("HuggingFaceTB/SmolLM2-135M", 0), ("openai-community/gpt2", 0), ("openai-community/gpt2", 2)],
)
def test_the_original_order_is_lm_evals(model, shots, tmp_path):
    package = util.find_spec("lm_eval") or pytest.skip("needs the lm-eval extra")
    definitions = Path(package.origin).parent / "tasks" / "mmlu" / "default"
    subjects = sorted({subject for subject, *_ in published.QUESTIONS})
    examples = [(s, f"Is {n} odd?", ["Yes", "No", "So", "Lo"], n) for s in subjects for n in (1, 0)]
    for subject in subjects:
        files = {
            split: str(published.mmlu_parquet(tmp_path / f"{split}-{subject}.parquet", of_subject))
            for split, questions in (("test", published.QUESTIONS), ("dev", examples))
            for of_subject in [[question for question in questions if question[0] == subject]]
        }
        task = {"include": str(definitions / f"mmlu_{subject}.yaml"), "task": subject, "tag": []}
        task |= {"dataset_path": "parquet", "dataset_name": None}
        task["dataset_kwargs"] = {"data_files": files, "cache_dir": str(tmp_path / "cache")}
        (tmp_path / f"{subject}.yaml").write_text(json.dumps(task))
    (checkpoint := locate(model)).fetch()
    command = [sys.executable, "-c", HARNESS, checkpoint.folder, tmp_path, str(shots), *subjects]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    subprocess.run(command, check=True, env=os.environ | offline, timeout=600)
    expected, accuracy = json.loads((tmp_path / "found.json").read_text())

    config = ps.load_config("mmlu")
    config.models, config.task.file = (model,), str(tmp_path / "test-*.parquet")
    if shots:
        config.prompt.shots, config.task.shots_file = shots, str(tmp_path / "dev-*.parquet")
    results = ps.run(config, tmp_path / "run")
    found = {
        prompt["user"]: row
        for name in results.settings
        for prompt, row in zip(results.prompts(name), results.measurements(None, name), strict=True)
        if row["ordering"] == 0
    }
    assert (found.keys(), len(found)) == (expected.keys(), len(published.QUESTIONS))
    for text, row in found.items():
        np.testing.assert_allclose(row["choice_scores"], expected[text], atol=1e-3, rtol=0)
        assert row["forced_choice"] == "ABCD"[np.argmax(expected[text])]
    assert np.mean([row["forced_choice_correct"] for row in found.values()]) == accuracy
