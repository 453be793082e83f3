"""Only what we wrote is replaced or deleted."""

import json
import shutil

import pytest

from permsnr_jax.io import files
from tests.support import tiny
from tests.support.made_up import write_workdir
from tests.support.paths import FIXTURES
from tests.support.stand_in import StandIn

THEIRS = b"the user's own work"


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(THEIRS)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def workdir(tmp_path):
    return write_workdir(tmp_path / "run", ["a/b-1B", "a/c-2B", "a/d-3B"])


@pytest.mark.parametrize(
    "name",
    ["results.csv", "report.html", "tables/table1.tex", "figures/d2m4_projection.pdf", "tables"],
)
def test_a_report_is_refused_where_a_file_is_in_its_way(cli, workdir, tmp_path, name):
    plant(tmp_path / "paper", name)
    before = contents(tmp_path)
    status, output, log = cli("--mode=report", "--workdir", workdir, "--output", tmp_path / "paper")
    assert status == 2, log
    assert output == ""
    assert log.count("\n") == 1, log
    assert contents(tmp_path) == before
    assert f"{tmp_path / 'paper' / name} is in the way" in log


@pytest.mark.parametrize(
    "name", ["results.csv", "tables/table1.tex", "figures/d2m1_snr_by_layer.png", "d2m1/notes.txt"]
)
@pytest.mark.parametrize("has_run", [False, True])
def test_a_run_is_refused_before_any_work(
    stand_in, cli, llama, tmp_path, monkeypatch, name, has_run
):
    if has_run:
        assert cli(*tiny.flags(llama, tmp_path, task__settings="d1m3"), figures=False)[0] == 0
    plant(tmp_path, name)
    before = contents(tmp_path)
    monkeypatch.setattr(StandIn, "load", None)
    status, _, log = cli(*tiny.flags(llama, tmp_path))
    (tmp_path / ".lock").touch()
    assert status == 2, log
    assert "is in the way" in log
    assert contents(tmp_path) == before | {tmp_path / ".lock": b""}


def test_a_report_shares_a_folder_with_other_files(cli, workdir, tmp_path):
    paper, theirs = tmp_path / "paper", ["tables/seeds.tex", "figures/loss_trajectory.png"]
    plant(paper, *theirs)
    command = ["--mode=report", "--workdir", workdir, "--output", paper]
    assert cli(*command, figures=True)[0] == 0
    assert (paper / "figures" / "correlation_by_depth.png").exists()

    assert cli(*command, "--config.models=a/b-1B", figures=True)[0] == 0
    assert not list(paper.glob("*/correlation_by_depth.*"))
    assert [(paper / name).read_bytes() for name in theirs] == [THEIRS] * 2
    table = paper / "tables" / "results.tex"
    table.write_text(edited := table.read_text().replace("model", "Model"))
    assert (cli(*command)[0], table.read_text()) == (2, edited)


def test_a_report_that_was_killed_still_owns_its_files(cli, workdir, monkeypatch):
    command, write = ["--mode=report", "--workdir", workdir], files.write_file

    def dying(path, content):
        if path.name == "results.csv":
            raise OSError("killed")
        write(path, content)

    assert cli(*command)[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(files, "write_file", dying)
        assert cli(*command, "--config.models=a/b-1B")[0] == 75
    assert cli(*command, "--config.models=a/c-2B")[0] == 0
    assert "a/c-2B" in (workdir / "results.csv").read_text()


def test_a_report_from_before_the_ledger_is_set_aside(cli, tmp_path):
    shutil.copytree(FIXTURES / "v2" / "workdir", tmp_path / "run")
    earlier = (tmp_path / "run" / "results.csv").read_bytes()
    assert cli("--mode=report", "--workdir", tmp_path / "run")[0] == 0
    assert (tmp_path / "run" / "earlier_report" / "results.csv").read_bytes() == earlier
    assert (tmp_path / "run" / "results.csv").read_bytes() != earlier


@pytest.mark.parametrize("mode", ["plan", "check", "bench"])
def test_a_modes_own_file_may_be_the_users(cli, llama, tmp_path, mode):
    (path := tmp_path / f"{mode}.json").write_text(theirs := json.dumps({"model": "mine"}))
    status, _, log = cli(f"--mode={mode}", *tiny.flags(llama, tmp_path))
    assert status == 2, log
    assert "is in the way" in log
    assert path.read_text() == theirs


def test_a_conversion_leaves_the_users_folder_alone(cli, hub, llama, tmp_path):
    hub.models["open"] = {path.name: path.read_bytes() for path in llama.iterdir()}
    plant(target := tmp_path / "converted" / "org--open", "config.json")
    status, _, log = cli("--mode=convert", "--config.models=org/open", f"--workdir={tmp_path}")
    assert status == 2, log
    assert "is in the way" in log
    assert [*contents(target).values()] == [THEIRS]
