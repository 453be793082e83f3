"""Whole studies, through the real entry point."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny
from ml_collections import ConfigDict
from safetensors.numpy import load_file, save_file

import permsnr_jax as ps
from permsnr_jax import main
from permsnr_jax.config.reading import validated
from permsnr_jax.engine.runner import Runner
from permsnr_jax.tasks.settings import make_settings
from permsnr_jax.workdir.store import folder_name

FIXTURES = Path(__file__).parent / "fixtures"
CONFIGS = Path(__file__).parents[1] / "configs"


@pytest.mark.newest
@pytest.mark.lowest
def test_a_run_writes_the_promised_files(cli, llama, tmp_path):
    status, output, log = cli(*tiny.flags(llama, tmp_path), figures=True)
    assert status == 0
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
    assert (manifest["format_version"], manifest["versions"]["jax"]) == (3, jax.__version__)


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
    assert status == 1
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
        monkeypatch.setattr("permsnr_jax.study.measure._LARGEST", np.inf)
    tensors = load_file(own_llama / "model.safetensors")
    tensors["model.embed_tokens.weight"] *= np.float32(1e25)
    save_file(tensors, own_llama / "model.safetensors")
    status, output, log = cli(
        *tiny.flags([own_llama, llama], tmp_path / "run", task__settings="d2m1,d1m3")
    )
    results = ps.open_workdir(tmp_path / "run")
    assert (status, list(results.failures)) == (1, [str(own_llama)])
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
    status, output, _ = cli(*tiny.flags([llama, f"random:{llama}"], tmp_path))
    real, twin = ps.open_workdir(tmp_path).table()
    assert (status, twin["twin"], twin["accuracy"]) == (0, True, None)
    assert 0 < twin["snr"] != real["snr"]
    assert "needs at least 3 models, has 1" in output


def test_the_checkpoints_sampling_values_are_stored(cli, own_llama, tmp_path):
    tiny.edit_json(
        own_llama / "generation_config.json", do_sample=True, temperature=0.7, top_p=0.95
    )
    assert cli(*tiny.flags(own_llama, tmp_path / "run", sampling__preset="checkpoint"))[0] == 0
    stored = ps.open_workdir(tmp_path / "run").summary()["sampling"]
    assert (stored["top_k"], stored["top_p"], stored["preset"]) == (50, 0.95, "checkpoint")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.task.problem=3", "did you mean task.problems?"),
        ("--config.temperature=0", "did you mean sampling.temperature?"),
        ("--config.task.orderings=25", "only 24 orderings"),
        ("--config.task.settings=(2,201)", "only 201 distinct values"),
        ("--config.task.settings=(0,2)", "depth of 1 or more"),
        ("--config.task.settings=2", "use pairs such as"),
        ("--config.task.problems=0.5", "use a whole number"),
        ("--config.task.file=absent.jsonl", "No such file"),
        ("--config.sampling.top_p=0", "sampling.top_p is 0.0"),
        ("--config.sampling.temperature=nan", "use a number"),
        ("--config.dtype=int8", "use one of auto"),
        ("--config.seed=-1", "seed is -1"),
        ("--config.models=", "models is empty"),
        ("--config.mesh.model=3", "does not divide"),
        ("--config.hosts.count=2", "set hosts.coordinator"),
        ("--config.controls.poolings=middle", "use one of without_first"),
        ("--config=absent.py", "not found"),
        ("--mode=train", "invalid choice"),
        ("--mode=report", "no manifest.json"),
        ("--worker=3", "unrecognized"),
    ],
)
def test_bad_usage_gets_one_line_and_status_2(cli, llama, tmp_path, flag, message):
    status, output, log = cli(*tiny.flags(llama, tmp_path / "run"), flag)
    assert (status, output, log.count("\n")) == (2, "", 1)
    assert message in log
    assert not (tmp_path / "run").exists()


def test_a_misspelt_field_in_a_config_file(cli, tmp_path):
    text = "import permsnr_jax as ps\ndef get_config():\n  ps.default_config().task.problem = 3\n"
    (tmp_path / "mine.py").write_text(text)
    status, _, log = cli("--config", tmp_path / "mine.py")
    assert (status, log.count("\n")) == (2, 1)
    assert "problems" in log


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.py")), ids=lambda path: path.stem)
def test_a_bundled_config_runs_by_name(path, stand_in, cli, tmp_path):
    """The configs of data sets need a file, and say so. test_datasets gives them one."""
    model = tiny.write(tmp_path / "model", "llama", max_position_embeddings=4096)
    flags = [f"--config.models={model}", "--config.task.problems=2", "--config.task.orderings=2"]
    status, _, log = cli(f"--config={path.stem}", *flags, f"--workdir={tmp_path}")
    if "task.file=FILE" in path.read_text():
        assert (status, "set task.file" in log) == (2, True)
    else:
        names = ps.open_workdir(tmp_path).settings
        assert (status, len(ps.open_workdir(tmp_path).table())) == (0, len(names))
        assert path.stem in names or not re.fullmatch(r"d\dm\d", path.stem)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (2, 8, 8, 256)),
        (["--config.seed=1"], (2, 8, 8, 256)),
        (["--config.models=mine"], (1, None, 50, 1024)),
        (["--config.task.file=mine.jsonl"], (2, None, 50, 1024)),
        (["--config=quick", "--config.models=mine"], (1, 8, 8, 256)),
    ],
)
def test_the_demos_sizes_are_for_the_demo_alone(flags, expected, cli, monkeypatch):
    configs = []
    monkeypatch.setitem(main._MODES, "run", lambda config, _: configs.append(config))
    assert cli(*flags)[0] == 0
    ((models, task, sampling),) = ((c.models, c.task, c.sampling) for c in configs)
    assert (len(models), task.problems, task.orderings, sampling.max_new_tokens) == expected


@pytest.mark.parametrize(("problems", "used"), [(None, (100, 150)), (100, (100, 100))])
def test_a_config_means_the_same_after_a_trip_through_json(problems, used, tmp_path):
    (file := tmp_path / "a.json").write_text(json.dumps([{"lines": ["a", "b"], "answer": 1}] * 150))
    config, counts = ps.default_config(), []
    config.task.problems = problems
    for config.task.file in (None, str(file)):
        task = validated(ConfigDict(json.loads(config.to_json()))).task
        counts += [len(setting.problems) for setting in make_settings(task, 0)]
    assert tuple(counts) == used


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        ("models", "a/b, c", ("a/b", "c")),
        ("models", "('a/b','c')", ("a/b", "c")),
        ("models", "(a/b,c)", ("a/b", "c")),
        ("task.settings", "((2,4),(3,4))", ((2, 4), (3, 4))),
        ("task.settings", "2,7", ((2, 7),)),
        ("sampling.temperature", "0", 0.0),
        ("task.problems", "None", None),
        ("bench.peer_ways", "", ()),
        ("keep_pooled", "false", False),
        ("report.sizes", "a/b-2.5=1.5,c=7", (("a/b-2.5", 1.5), ("c", 7.0))),
    ],
)
def test_flags_are_read_as_people_type_them(field, text, value):
    found = validated(ps.default_config(), {field: text})
    for name in field.split("."):
        found = getattr(found, name)
    assert found == value


def test_distinct_models_get_distinct_safe_folders():
    names = ["a/b", "a--b", "a/b@v1", "./a/b", "/a/b", "x/a/b", "random:a/b", "..", "a-/b", "a/-b"]
    folders = set(map(folder_name, names))
    assert len(folders) == len(names)
    assert not any("/" in folder or folder.startswith(".") for folder in folders)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "cores"), ({"XLA_FLAGS": "--xla_force_host_platform_device_count=3"}, "3")],
)
def test_import_starts_no_backend_and_cpu_devices_follow_cores(variables, expected):
    code = (
        "import sys, permsnr_jax as ps; assert 'jax' not in sys.modules\n"
        "[getattr(ps, name) for name in ps.__all__]\n"
        "import jax; from permsnr_jax.engine.mesh import *\n"
        "assert not jax._src.xla_bridge.backends_are_initialized()\n"
        "assert 'torch' not in sys.modules\n"
        f"request_cpu_devices(); cores = usable_cores()\n"
        f"assert len(jax.devices('cpu')) == {expected}"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.newest
def test_the_command_never_imports_torch(llama, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "permsnr_jax.main", "--mode=plan"]
    done = subprocess.run([*command, *tiny.flags(llama, tmp_path)], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0, done.stderr[-2000:]
    assert "tokenizers" in imported
    assert "torch._C" not in imported


@pytest.mark.newest
@pytest.mark.lowest
def test_format_version_1_opens_whole_and_resumes(cli, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    stored = ps.open_workdir("workdir")
    assert ps.permutation_snr(stored.pooled()).mean() == pytest.approx(
        stored.summary()["snr"], 1e-5
    )
    assert cli("--mode=report", "--workdir=workdir", figures=True)[0] == 0
    assert (tmp_path / "workdir" / "report.html").exists()

    (folder,) = Path("workdir/d2m1").glob("checkpoint-*")
    (folder / "summary.json").unlink()
    (folder / "chunks" / "000002.json").unlink()
    status, _, log = cli(*tiny.flags("./checkpoint", "workdir", task__problems=4, chunk_prompts=8))
    assert status == 0
    assert "2 of 4 problems are done" in log
    tiny.assert_same_results("workdir", FIXTURES / "v1" / "workdir")
