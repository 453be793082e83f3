"""Whole studies, through the real entry point."""

import csv
import json
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import permsnr_jax as ps
from permsnr_jax.engine.runner import Runner
from tests.support import tiny
from tests.support.reports import all_said


@pytest.mark.newest
@pytest.mark.lowest
def test_a_run_writes_the_promised_files(cli, llama, tmp_path):
    status, output, log = cli(*tiny.flags(llama, tmp_path), figures=True)
    assert status == 0, log
    for name in ("report.html", "tables/accuracy.tex", "figures/d2m1_snr_by_layer.pdf"):
        assert (tmp_path / name).stat().st_size
    assert f"measuring {llama} on d2m1\n" in log
    assert re.search(r"24/24 prompts, [\d,.]+ tokens/s", log)
    for path in tmp_path.glob("tables/*.csv"):
        assert len(path.read_text().splitlines()) > 1 and "n/a" not in path.read_text(), path
    assert "nan" not in output.lower()

    results = ps.open_workdir(tmp_path)
    (row,) = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    summary, prompts, responses = results.summary(), results.prompts(), results.responses()
    assert list(row)[:4] == ["model", "setting", "accuracy", "snr"]
    assert float(row["snr"]) == summary["snr"] == np.mean(summary["snr_by_layer"])
    assert list(prompts[0]) == ["problem", "ordering", "system", "user", "answer"]
    assert {"problem", "ordering", "text", "finished", "extracted", "correct"} <= responses[
        0
    ].keys()
    assert summary["cut_off"] == np.mean([not response["finished"] for response in responses])

    expected = ps.load(llama).pool(tiny.conversations(6, 4)).reshape(6, 4, 4, 48)
    assert tiny.relative_error(results.pooled(), expected) < 1e-5
    np.testing.assert_allclose(
        summary["snr_by_layer"], tiny.float64_snr(expected), rtol=1e-4, atol=1e-9
    )
    between, within = (np.array(summary[f"{term}_by_layer"]) for term in ("between", "within"))
    assert summary["snr_by_layer"] == pytest.approx(between / (within + 1e-8))
    (folder,) = (path for path in (tmp_path / "d2m1").iterdir() if path.is_dir())
    assert (folder / "prompt.txt").read_text().endswith(f"{prompts[0]['user']}<end>\nassistant\n")
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["versions"]["jax"]) == (4, jax.__version__)


def test_failed_models_are_skipped_and_memory_is_freed(
    cli, llama, own_llama, tmp_path, monkeypatch
):
    tensors = load_file(own_llama / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = np.nan
    save_file(tensors, own_llama / "model.safetensors")
    other, alive, place = tiny.write(tmp_path / "other", "llama", seed=1), [], Runner.place

    def counting(*arguments):
        alive.append(sum(array.shape == (tiny.VOCABULARY, 48) for array in jax.live_arrays()))
        return place(*arguments)

    monkeypatch.setattr(Runner, "place", counting)
    status, output, log = cli(
        *tiny.flags([own_llama, llama, tmp_path / "absent", other, f"{llama}/"], tmp_path / "run")
    )
    assert status == 1, log
    assert (output + log).count("not finite at layer 2") == 1
    assert "2 model(s) were skipped" in output
    assert log.index("no such folder") < log.index("loading")
    assert [row["model"] for row in ps.open_workdir(tmp_path / "run").table()] == [
        str(llama),
        str(other),
    ]
    assert len(alive) == 3
    assert max(alive) == alive[0]


@pytest.mark.parametrize("found_in", ["a chunk", "the summary"])
def test_a_model_that_overflows_the_snr_costs_only_itself(
    cli, llama, own_llama, tmp_path, monkeypatch, found_in
):
    if found_in == "the summary":
        monkeypatch.setattr("permsnr_jax.study.measure.LARGEST_STATE", np.inf)
    tensors = load_file(own_llama / "model.safetensors")
    tensors["model.embed_tokens.weight"] *= np.float32(1e25)
    save_file(tensors, own_llama / "model.safetensors")
    status, output, log = cli(
        *tiny.flags([own_llama, llama], tmp_path / "run", task__settings="d2m1,d1m3")
    )
    results = ps.open_workdir(tmp_path / "run")
    assert status == 1, log
    assert list(results.failures) == [str(own_llama)]
    assert (output + log).count(results.failures[str(own_llama)]) == 1
    assert [row["model"] for row in results.table()] == [str(llama)] * 2


def test_a_small_study_has_the_responses_of_a_larger_one(cli, llama, tmp_path):
    assert cli(*tiny.flags(llama, tmp_path / "small", task__problems=4, task__orderings=2))[0] == 0
    assert cli(*tiny.flags(llama, tmp_path / "large"))[0] == 0
    large = [
        r
        for r in ps.open_workdir(tmp_path / "large").responses()
        if r["problem"] < 4 and r["ordering"] < 2
    ]
    assert ps.open_workdir(tmp_path / "small").responses() == large


def test_a_twin_has_other_weights_and_stays_out_of_correlations(cli, llama, tmp_path):
    status, _, log = cli(*tiny.flags([llama, f"random:{llama}"], tmp_path))
    real, twin = ps.open_workdir(tmp_path).table()
    assert status == 0, log
    assert twin["twin"] is True
    assert twin["accuracy"] is None
    assert 0 < twin["snr"] != real["snr"]
    assert "needs at least 3 models, has 1" in all_said(tmp_path)


def test_the_checkpoints_sampling_values_are_stored(cli, own_llama, tmp_path):
    tiny.edit_json(
        own_llama / "generation_config.json", do_sample=True, temperature=0.7, top_p=0.95
    )
    assert cli(*tiny.flags(own_llama, tmp_path / "run", sampling__preset="checkpoint"))[0] == 0
    stored = ps.open_workdir(tmp_path / "run").summary()["sampling"]
    assert (stored["top_k"], stored["top_p"], stored["preset"]) == (50, 0.95, "checkpoint")
