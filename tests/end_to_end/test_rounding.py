"""In bfloat16, rounding is cured, avoided or declared, and it is never taken for a finding."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import permsnr_jax as ps
from permsnr_jax.backend import MOST_ROUNDING
from permsnr_jax.commands import backends
from permsnr_jax.engine import backend as jax_backend
from permsnr_jax.engine.mesh import resolve_dtype
from permsnr_jax.study import prompts
from permsnr_jax.study.helpers import Helpers
from tests.support import tiny
from tests.support.offsets import with_key_biases
from tests.support.reports import all_said

FORCED = {"sampling__max_new_tokens": 0, "controls__forced_choice": True, "batch__prompts": 8}


@pytest.fixture(scope="module")
def curable(tmp_path_factory):
    return with_key_biases(tmp_path_factory.mktemp("models") / "slow", [-3, -2, -1])


@pytest.fixture(scope="module")
def incurable(tmp_path_factory):
    return with_key_biases(tmp_path_factory.mktemp("models") / "fast", [0, 1])


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def resolved(name, platform):
        return resolve_dtype("bfloat16" if name == "auto" else name, platform)

    monkeypatch.setattr(jax_backend, "resolve_dtype", resolved)


@pytest.fixture
def study(cli, tmp_path):
    """Returns the first model's summary and states, and all that was said."""

    def run(model, name, **fields):
        status, out, log = cli(*tiny.flags(model, tmp_path / name, **FORCED | fields))
        assert status == 0, log
        results = ps.open_workdir(tmp_path / name)
        result = results.models[0], "d2m1"
        states = results.pooled(*result) if fields.get("keep_pooled", True) else None
        return (
            results.summary(*result),
            states,
            " ".join([*(out + log).split(), all_said(tmp_path / name)]),
        )

    return run


def test_centring_cures_an_offset_and_an_earlier_result_grows_without_it(
    study, curable, monkeypatch
):
    exact, exact_states, _ = study(curable, "exact", dtype="float32")
    centred, states, said = study(curable, "centred", dtype="bfloat16")
    assert centred["centred"] and centred["rounding"] < MOST_ROUNDING
    assert tiny.relative_error(states, exact_states) < 0.01
    assert centred["snr"] == pytest.approx(exact["snr"], rel=0.03)
    assert "changes the hidden states" in said and "moves the results" not in said
    assert "rounding" not in exact and "centred" not in exact

    with monkeypatch.context() as patch:
        patch.setattr(backends.EitherBackend, "probe", lambda *_: None)
        _, earlier, said = study(curable, "earlier", dtype="bfloat16")
    assert tiny.relative_error(earlier, exact_states) > 0.03
    assert "was not tested for rounding" in said
    grown, _, said = study(curable, "earlier", dtype="bfloat16", task__problems=7)
    assert "centred" not in grown and grown["rounding"] > MOST_ROUNDING
    assert "Rounding to bfloat16 moves the results of slow" in said


@pytest.mark.parametrize("parts", [2, tiny.slow(4)])
def test_a_split_model_is_centred_alike(study, curable, parts):
    _, exact, _ = study(curable, "exact", dtype="float32")
    _, states, _ = study(curable, "split", dtype="bfloat16", mesh__model=parts)
    assert tiny.relative_error(states, exact) < 0.01


def test_auto_takes_float32_for_what_centring_cannot_cure_and_keeps_it(
    study, incurable, curable, as_on_a_gpu, tmp_path
):
    _, exact, _ = study(incurable, "exact", dtype="float32", task__problems=7)
    summary, _, said = study([incurable, curable], "auto")
    assert summary["dtype"] == "float32" and summary["rounding"] > MOST_ROUNDING
    assert "fast ran in float32, because" in said and "moves the results" not in said
    assert ps.open_workdir(tmp_path / "auto").summary(str(curable), "d2m1")["dtype"] == "bfloat16"
    grown, states, said = study(incurable, "auto", dtype="bfloat16", task__problems=7)
    assert "keeps the float32 of its results" in said
    assert (grown["dtype"], grown["rounding"]) == ("float32", summary["rounding"])
    assert tiny.relative_error(states, exact) < 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "auto"])
def test_where_float32_is_not_allowed_or_does_not_fit_the_findings_say_so(
    study, incurable, as_on_a_gpu, monkeypatch, dtype
):
    monkeypatch.setattr(jax_backend.JaxBackend, "fits", lambda *_: dtype != "auto")
    summary, _, said = study(incurable, "run", dtype=dtype)
    assert summary["dtype"] == "bfloat16"
    assert "Rounding to bfloat16 moves the results of fast" in said


def test_the_rounding_of_stored_weights_counts_and_nan_is_named(study, cli, tmp_path):
    folder = tiny.write(tmp_path / "offset", "gpt2")
    tensors = load_file(folder / "model.safetensors")
    tensors["wpe.weight"] += 200  # which every norm removes
    save_file(tensors, folder / "model.safetensors")
    assert study(folder, "offset", dtype="bfloat16")[0]["rounding"] > MOST_ROUNDING
    tensors["h.1.mlp.c_fc.weight"][0] = np.nan
    save_file(tensors, folder / "model.safetensors")
    status, _, log = cli(*tiny.flags(folder, tmp_path / "nan", dtype="bfloat16", **FORCED))
    assert status == 1 and "not finite at layer 2" in log and "nan%" not in log


def test_states_that_were_dropped_before_the_test_keep_a_note(study, llama, monkeypatch):
    fields = {"dtype": "bfloat16", "keep_pooled": False}
    with monkeypatch.context() as patch:
        patch.setattr("permsnr_jax.study.target.repeated_prompts", lambda *_: [])
        study(llama, "run", **fields)
    _, _, said = study(llama, "run", sampling__max_new_tokens=2, **fields)
    assert "hidden states is not tested against rounding" in said


def test_load_centres_or_takes_float32(curable, incurable, as_on_a_gpu):
    asked = tiny.conversations(2, 2)
    for folder, most in ((curable, 0.01), (incurable, 1e-4)):
        exact = ps.load(folder, "float32").pool(asked)
        assert tiny.relative_error(ps.load(folder).pool(asked), exact) < most


def test_repeats_are_resumed_and_their_states_dropped_with_the_rest(study, llama, tmp_path):
    fields = {"dtype": "bfloat16", "sampling__max_new_tokens": 3, "sampling__temperature": 0}
    whole, _, _ = study(llama, "run", **fields)
    (folder,) = (path.parent for path in tmp_path.glob("run/*/*/summary.json"))
    rows = list(map(json.loads, (folder / "measurements.jsonl").read_text().splitlines()))
    moved = np.abs([np.subtract(r["repeat"]["choice_scores"], r["choice_scores"]) for r in rows])
    assert 0 < moved.max() < 0.3 and all("text" in row["repeat"] for row in rows)
    (folder / "summary.json").unlink()
    shutil.rmtree(folder / "repeats")
    again, _, _ = study(llama, "run", keep_pooled=False, **fields)
    assert 0 < again["rounding_share"] == pytest.approx(whole["rounding_share"], rel=0.5)
    assert not list(folder.rglob("pooled"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_blind_model_gets_no_claim_and_a_tenth_that_is_not_blind_is_found(
    study, llama, monkeypatch, dtype
):
    monkeypatch.setattr(prompts, "sorted", tuple, raising=False)  # so that sums go in any order
    fields = {"dtype": dtype, "task__problems": 40, "task__orderings": 6}
    _, states, said = study(f"set:{llama}", "blind", **fields)
    assert np.ptp(states, axis=1).max() > 0
    assert "changes the" not in said and "It is beyond noise" not in said

    blind = prompts.Prompts.request

    def with_a_tenth_in_order(self, prompt):
        request, (problem, ordering) = blind(self, prompt), prompt
        choices = request.continuations[:: -1 if ordering % 2 else 1]
        return request if problem % 10 else replace(request, items=(), continuations=choices)

    monkeypatch.setattr(prompts.Prompts, "request", with_a_tenth_in_order)
    _, _, said = study(f"set:{llama}", "tenth", **fields)
    assert "changes the answers." in said and "changes the hidden states" in said


def test_the_next_models_test_takes_turns_with_the_self_check(study, llama, monkeypatch):
    """Only in one process can they wait for each other."""
    kinds = Helpers(*(ThreadPoolExecutor(8) for _ in Helpers._fields))
    used, probe = [], backends.EitherBackend.probe
    monkeypatch.setattr(Helpers, "start", lambda count: kinds)
    monkeypatch.setattr(backends.EitherBackend, "probe", lambda *a: used.append(a[1]) or probe(*a))
    study(llama, "run", dtype="bfloat16")
    assert used == [kinds.checks]
