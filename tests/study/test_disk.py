"""A study on a disk that cannot hold all of its models."""

import shutil
from pathlib import Path

import filelock
import pytest
from huggingface_hub import constants

from permsnr_jax.models.sources import locate
from tests.support import servers, tiny

NAMES = ["m0", "m1", "m2", "m3"]


@pytest.fixture
def disk(hub, stand_in, tmp_path, monkeypatch):
    """Its `size` is in models' weights, and its `peak` is the most that it has held."""
    for seed, name in enumerate(NAMES):
        hub.models[name] = servers.files_of(tiny.write(tmp_path / name, "llama", seed))
    weights, usage = len(hub.models["m0"]["model.safetensors"]), shutil.disk_usage

    class Disk:
        size, peak = 100, 0

        def held(self):
            blobs = Path(constants.HF_HUB_CACHE).glob("*/blobs/*")
            return sorted(b.parts[-3][-2:] for b in blobs if b.stat().st_size == weights)

        def usage(self, path):
            return usage(path)._replace(free=int((self.size - len(self.held())) * weights))

        def note_download(self, method, path):
            if method == "GET" and path.endswith(".safetensors"):
                self.peak = max(self.peak, len(self.held()) + 1)

    disk = Disk()
    hub.fault = disk.note_download
    monkeypatch.setattr(shutil, "disk_usage", disk.usage)
    return disk


def flags(workdir, names=NAMES, **fields):
    return tiny.flags([f"org/{name}" for name in names], workdir, **fields)


def test_nothing_is_removed_while_there_is_room(disk, cli, tmp_path):
    assert cli(*flags(tmp_path / "run"))[0] == 0
    assert disk.held() == NAMES


@pytest.mark.lowest
@pytest.mark.parametrize("size", [2, 3])
def test_only_the_studys_own_downloads_make_room(disk, hub, cli, tmp_path, size):
    locate("org/m0").fetch()
    disk.size = size + 0.6
    status, _, log = cli(*flags(tmp_path / "run"))
    assert status == 0, log
    assert disk.peak == size
    assert "will not suffice" not in log
    assert {"m0", "m3"} <= set(disk.held())
    weights = [path for verb, path in hub.requests if verb == "GET" and ".safetensors" in path]
    assert len(weights) == len(NAMES)


def test_a_later_run_of_the_workdir_makes_room_and_another_workdir_does_not(disk, cli, tmp_path):
    disk.size = 2.6
    assert cli(*flags(tmp_path / "run", NAMES[:2]))[0] == 0
    status, _, log = cli(*flags(tmp_path / "other", NAMES[2:]))
    assert status == 1, log
    assert disk.held() == NAMES[:2]
    assert log.index("will not suffice") < log.index("skipping org/m2: its weights take")
    killed = Path(constants.HF_HUB_CACHE, "models--org--m0", "blobs", "0f.1a.incomplete")
    killed.touch()
    assert cli(*flags(tmp_path / "run", NAMES[::-1], task__problems=7))[0] == 0
    assert (disk.peak, killed.exists()) == (2, False)


def test_weights_that_the_user_has_under_another_revision_stay(disk, hub, cli, tmp_path):
    locate("org/m0@v1").fetch()
    hub.main, disk.size = servers.SECOND, 2.6
    assert cli(*flags(tmp_path / "run"))[0] == 0
    assert (locate("org/m0@v1").folder / "model.safetensors").exists()


def test_the_plan_says_when_the_disk_will_not_suffice(disk, bucket, cli, tmp_path):
    def says(size, workdir, **fields):
        disk.size = size
        output = cli("--mode=plan", *flags(workdir, task__problems=30, **fields))[1]
        return "the disk will not suffice" in output

    # A model's pooled states are a quarter of its weights.
    assert [says(size, tmp_path / "run") for size in (1.8, 2.5)] == [True, False]
    assert not says(1.8, tmp_path / "run", keep_pooled=False)
    assert [says(size, "gs://bucket/run") for size in (0.9, 1.1)] == [True, False]
    assert disk.held() == []


@pytest.mark.parametrize("ours", ["failed", "was deleted"])
def test_weights_that_the_user_fetched_after_us_are_theirs(disk, hub, cli, tmp_path, ours):
    def refusing(method, path):
        return 403 if method == "GET" and path.endswith(".safetensors") else None

    hub.fault = refusing if ours == "failed" else disk.note_download
    assert cli(*flags(tmp_path / "run", ["m0"]))[0] == (ours == "failed")
    hub.fault, weights = disk.note_download, locate("org/m0").folder / "model.safetensors"
    for path in (weights.resolve(), weights):
        path.unlink(missing_ok=True)
    locate("org/m0").fetch()
    disk.size = 1.6
    assert (cli(*flags(tmp_path / "run", ["m1"]))[0], disk.held()) == (1, ["m0"])


def test_nothing_is_removed_where_that_makes_too_little_room(disk, hub, cli, tmp_path):
    hub.models["m1"]["model.safetensors"] *= 3
    assert cli(*flags(tmp_path / "run", ["m0"]))[0] == 0
    disk.size = 2.6
    status, _, log = cli(*flags(tmp_path / "run", ["m1"]))
    assert status == 1, log
    assert disk.held() == ["m0"]
    assert "its weights take" in log


def test_a_download_that_is_going_on_is_left_alone(disk, cli, tmp_path):
    assert cli(*flags(tmp_path / "run", ["m0"]))[0] == 0
    cache, disk.size = Path(constants.HF_HUB_CACHE), 1.9
    parts = [
        cache / "models--org--m0" / "blobs" / f"0f{ending}.incomplete" for ending in ("", ".1a")
    ]
    for part in parts:
        part.touch()
    with filelock.FileLock(cache / ".locks" / "models--org--m0" / "0f.lock"):
        assert (cli(*flags(tmp_path / "run", ["m1"]))[0], disk.held()) == (0, ["m1"])
    assert all(part.exists() for part in parts)
