"""The one command for whoever has a card."""

import json
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest

from tests.support.paths import ROOT

STEPS = ["devices", "command", "check", "sampling", "long_prompts", "parity"]


def prove(tmp_path, *flags):
    command = [ROOT / ".ci" / "gpu", "--small", *flags]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable})
    return done.returncode, json.loads((tmp_path / "gpu.json").read_text())


@pytest.mark.slow
def test_it_runs_to_its_end_on_cpu_devices(tmp_path):
    status, found = prove(tmp_path, "--seconds=1500")
    assert {name: step["passed"] for name, step in found.items()} == dict.fromkeys(STEPS, True), (
        found
    )
    assert status == 0, found
    assert 0 < found["check"]["share_of_tolerance"]["llama"] < 1
    assert found["sampling"]["seconds"] > 0 < found["long_prompts"]["seconds"]["zero-shot"]
    assert 0 < found["command"]["recorded"]["stream"] < found["command"]["seconds"]
    assert "passed" in found["parity"]["last_lines"][-1]


@pytest.mark.slow
def test_it_goes_on_after_a_step_fails_and_keeps_to_its_time(tmp_path):
    status, found = prove(tmp_path, "--seconds=4")
    assert status == 1, found
    assert list(found) == STEPS
    assert found["command"]["error"] == "it was stopped after 2 s"
    assert found["parity"]["error"] == "no time was left"


def test_a_card_is_predicted_by_its_own_data_sheet():
    named = runpy.run_path(str(ROOT / "benchmarks" / "prove_gpu.py"))["card_named"]
    kinds = ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "NVIDIA L4", "NVIDIA L40S", "cpu"]
    assert list(map(named, kinds)) == ["h100", "a100-40", "l4", None, None]


def test_the_cards_readings_give_its_busy_share_and_its_idle_time():
    on_the_card = runpy.run_path(str(ROOT / "benchmarks" / "whole_command.py"))["on_the_card"]
    use = [0, 0, 1, 1, 0.8, 0, 1, 0.5, 1, 0]  # the weights go to the card at second 4
    found = on_the_card(
        np.array([*enumerate(use)]), windows=[[1, 3.5], [6, np.inf]], tokens=[100, 50]
    )
    assert found == {
        "busy_share_in_streams": 0.75,
        "busy_share_in_all": 0.53,
        "idle_seconds_between_models": 3,
        "new_tokens_per_second": [50, 25],
    }
