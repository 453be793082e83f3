"""A read or a write that fails costs nothing that was committed."""

import builtins
import errno
import io
import itertools
import json
import os
import resource
import shutil
import threading

import numpy as np
import pytest
import tiny
from stand_in import StandIn

import permsnr_jax as ps
from permsnr_jax.io import arrays, files
from permsnr_jax.models.sources import hub
from permsnr_jax.models.weights import SafetensorsReader
from permsnr_jax.study import progress
from permsnr_jax.study import summarise as stages

ERRORS = (errno.EIO, errno.ENOSPC, errno.EMFILE)
CALLS = [(builtins, "open"), (io, "open")]
CALLS += [(os, n) for n in ("open", "stat", "listdir", "scandir", "mkdir", "rename", "replace")]
SMALL = {"task__problems": 2, "task__orderings": 2, "chunk_prompts": 2}


def committed(workdir):
    paths = [*workdir.glob("*/*/chunks/*.json"), *workdir.glob("*/*/pooled/*/*/*")]
    return {path.relative_to(workdir): path.read_bytes() for path in paths}


def copied(source, target):
    """As `cp -r` does it, with new times, so that every state must be read."""
    return shutil.copytree(source, target, copy_function=shutil.copy)


SWEEPS = range(int(os.environ.get("PERMSNR_ERRORS", "1")))


@pytest.mark.parametrize(
    ("stride", "shift"),
    [(25, tiny.SEED), *(tiny.slow(1, shift, marks=[pytest.mark.newest]) for shift in SWEEPS)],
)
def test_a_fault_at_any_call_loses_no_chunk(
    stride, shift, stand_in, cli, llama, tmp_path, monkeypatch
):
    """The three errors take turns. With PERMSNR_ERRORS=3, each meets every call."""
    larger = SMALL | {"task__problems": 3}
    assert cli(*tiny.flags(llama, tmp_path / "start", **SMALL))[0] == 0
    assert cli(*tiny.flags(llama, tmp_path / "fresh", **larger))[0] == 0
    before, statuses = committed(tmp_path / "start"), []

    def faulty(call):
        def wrapper(path=".", *arguments, **options):
            if str(path).startswith(str(workdir)) and next(calls) == fault:
                number = ERRORS[(fault + shift) % 3]
                raise OSError(number, os.strerror(number))
            return call(path, *arguments, **options)

        return wrapper

    for fault in itertools.count(shift % stride, stride):
        workdir, calls = copied(tmp_path / "start", tmp_path / "run"), itertools.count()
        with monkeypatch.context() as patch:
            for module, name in CALLS:
                patch.setattr(module, name, faulty(getattr(module, name)))
            status, _, log = cli(*tiny.flags(llama, workdir, **larger))
        assert before.items() <= committed(workdir).items(), log
        assert "damaged" not in log
        statuses.append(status)
        assert status == 0 or cli(*tiny.flags(llama, workdir, **larger))[0] == 0
        tiny.assert_same_results(workdir, tmp_path / "fresh")
        shutil.rmtree(workdir)
        if next(calls) <= fault:
            break
    assert statuses.count(75) > 50 // stride


@pytest.mark.slow
def test_too_few_file_descriptors_delete_nothing(cli, llama, tmp_path):
    assert cli(*tiny.flags(llama, tmp_path / "start", **SMALL))[0] == 0
    workdir = copied(tmp_path / "start", tmp_path / "copy")
    process = tiny.start(
        tiny.flags(llama, workdir, **SMALL),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (9, 9)),
    )
    assert "damaged" not in process.communicate(timeout=120)[1]
    assert committed(workdir) == committed(tmp_path / "start")


def test_a_failed_read_keeps_an_earlier_conversion(cli, llama, tmp_path, monkeypatch):
    arguments = ["--mode=convert", f"--config.models={llama}", f"--workdir={tmp_path}"]
    target = cli(*arguments)[1].strip()
    assert cli(*arguments, "--config.dtype=bfloat16")[0] == 0
    expected = ps.load(target).pool([[5, 6]])

    def failing(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(SafetensorsReader, "__call__", failing)
    status, _, log = cli(*arguments)
    assert (status, "Input/output error" in log) == (1, True)
    assert (ps.load(target).pool([[5, 6]]) == expected).all()
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("field", ["snr", "accuracy", "parameters", "forced_choice_accuracy"])
def test_an_edited_summary_is_made_again(field, stand_in, cli, llama, tmp_path):
    assert cli(*tiny.flags(llama, tmp_path, **SMALL))[0] == 0
    (path,) = tmp_path.glob("*/*/summary.json")
    right, chunks = json.loads(path.read_text()), committed(tmp_path)
    tiny.edit_json(path, **{field: 0.75})
    assert ps.open_workdir(tmp_path).table() == []
    assert cli(*tiny.flags(llama, tmp_path, **SMALL))[0] == 0
    assert (json.loads(path.read_text()), committed(tmp_path)) == (right, chunks)


def test_only_our_own_leftovers_are_removed(stand_in, cli, llama, tmp_path):
    assert cli(*tiny.flags(llama, tmp_path, **SMALL))[0] == 0
    (folder,) = (path.parent for path in tmp_path.glob("*/*/chunks"))
    ours = [
        place / f"a.json.{'0f' * 16}.partial" for place in (tmp_path, folder, folder / "chunks")
    ]
    theirs = [tmp_path / "notes.partial", folder / "chunks" / "notes.json", folder / "pooled" / "x"]
    for path in ours + theirs:
        path.write_text("")
    assert cli(*tiny.flags(llama, tmp_path, **SMALL))[0] == 0
    assert [path for path in ours + theirs if path.exists()] == theirs


def test_damage_that_keeps_its_time_is_recomputed_in_the_same_run(stand_in, cli, llama, tmp_path):
    assert cli(*tiny.flags(llama, tmp_path / "run", **SMALL))[0] == 0
    path = next(tmp_path.glob("run/*/*/pooled/000001/mean/0.*"))
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for name in ("run", "fresh"):
        assert cli(*tiny.flags(llama, tmp_path / name, **SMALL | {"task__problems": 3}))[0] == 0
    tiny.assert_same_results(tmp_path / "run", tmp_path / "fresh")


def test_an_array_in_several_files_reads_as_orbax_reads_it(tmp_path, monkeypatch):
    import ml_dtypes
    import numpy as np
    import orbax.checkpoint as ocp
    from etils import epath

    monkeypatch.setattr(arrays, "_FILE_BYTES", 50)
    array, folder = (
        np.arange(70).reshape(7, 10).astype(ml_dtypes.bfloat16),
        epath.Path(tmp_path / "a"),
    )
    arrays.save_arrays(folder, {"x": array})
    assert len(list((folder / "x").glob("*.0"))) == 3
    found = arrays.load_array(folder, "x", arrays.checksum(array), "")
    assert found.tobytes() == ocp.PyTreeCheckpointer().restore(folder)["x"].tobytes()


def test_fetching_and_summarising_run_beside_the_devices(
    stand_in, cli, llama, own_llama, tmp_path, monkeypatch
):
    """Each stage waits for an event that only another can set, so a lock-step run would fail."""
    fetched, second_runs, reads = threading.Event(), threading.Event(), []
    summarise, outcomes, load_array = stages.summarise, StandIn.run, arrays.load_array
    models = iter([lambda: fetched.wait(30), lambda: second_runs.set() is None])

    def fetch(checkpoint):
        if checkpoint.name == str(own_llama):
            fetched.set()

    def running(*arguments):
        assert next(models)()
        return outcomes(*arguments)

    def waiting(*arguments):
        assert second_runs.wait(30)
        summarise(*arguments)

    monkeypatch.setattr(hub.Checkpoint, "fetch", fetch)
    monkeypatch.setattr(StandIn, "run", running)
    monkeypatch.setattr(stages, "summarise", waiting)
    monkeypatch.setattr(arrays, "load_array", lambda *a: reads.append(a[:2]) or load_array(*a))
    status, _, log = cli(
        *tiny.flags([llama, own_llama], tmp_path / "run", controls__poolings="rules")
    )
    assert status == 0
    assert len(reads) == len(set(reads)) == 2 * 6 * 2
    assert "study 50%" in log
    assert "study 100%" in log


def test_the_first_estimate_leaves_out_compiling(monkeypatch):
    now = [1000.0]  # the first batch comes after a long wait
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.Bar(100, (0, 1)) as bar:
        for batch in range(2):
            assert "<?" in str(bar)
            now[0] += 20 * batch
            for _ in range(10):
                bar.advance()
        assert "<02:40" in str(bar)


def test_the_bar_moves_as_tokens_are_made(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.Bar(30, (0, 1), limit=100) as bar:
        bar.work(30, 0)
        for _ in range(30):
            now[0] += 2
            bar.work(0, 30)
        assert "65%" in str(bar)
        assert "0/30 prompts, 15 tokens/s" in str(bar)


def test_the_bar_of_a_model_in_the_papers_study_fits_80_columns(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.Bar(15000, (0, 1), limit=1024) as bar:
        bar.ncols = 79
        for _ in range(12000):
            now[0] += 0.02
            bar.work(1, 350)
            bar.advance(350)
        assert str(bar).endswith("12000/15000 prompts, 17,500 tokens/s [00:00<01:00, study 80%]")


@pytest.mark.slow
def test_a_run_outlives_the_reader_of_its_output(llama, tmp_path):
    fields = SMALL | {"sampling__max_new_tokens": 0, "controls__snr": False}
    process = tiny.start(tiny.flags(llama, tmp_path, **fields))
    process.stdout.close()
    process.stderr.close()
    assert process.wait(120) == 0
    assert (tmp_path / "report.html").exists()


def test_a_write_that_fails_in_orbaxs_thread_logs_no_traceback(tmp_path, monkeypatch, caplog):
    def write_text(path, *arguments, **options):
        if path.name == "_METADATA":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return written(path, *arguments, **options)

    folder = files.as_path(tmp_path / "arrays")
    written = type(folder).write_text
    monkeypatch.setattr(type(folder), "write_text", write_text)
    with pytest.raises(OSError, match="the disk is full"):
        arrays.save_arrays(folder, {"mean": np.ones((2, 2), np.float32)})
    assert "Traceback" not in caplog.text
