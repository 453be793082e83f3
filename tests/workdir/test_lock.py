"""One run at a time writes to a workdir, by a lock on disk or a lease in a bucket."""

import re
import threading
import time
from pathlib import Path

import pytest

import permsnr_jax as ps
from permsnr_jax.errors import StorageError
from permsnr_jax.io import files
from permsnr_jax.workdir import lock
from tests.support import tiny
from tests.support.stand_in import StandIn

RUN = "gs://bucket/run"


def test_a_lease_is_respected_until_it_goes_stale(bucket):
    folder = files.as_path(RUN)
    with lock.locked(folder), pytest.raises(ps.UsageError, match="in use"), lock.locked(folder):
        pass
    files.write_file(folder / lock.LOCK, "a run that was killed")
    with lock.locked(folder):
        assert files.read_bytes(folder / lock.LOCK) != b"a run that was killed"
    assert not any("keep_renewing" in thread.name for thread in threading.enumerate())
    assert not bucket.objects


def test_a_lease_is_renewed_after_a_failed_renewal(bucket):
    folder = files.as_path(RUN)
    with lock.locked(folder):
        bucket.fault = lambda *_: 400
        with pytest.raises(StorageError):
            files.read_bytes(folder / lock.LOCK)
        time.sleep(4 * lock.RENEW_SECONDS)
        renewed = threading.Event()
        bucket.fault, bucket.written = lambda *_: None, lambda _: renewed.set()
        assert renewed.wait(30)


def test_a_lease_that_another_run_took_first_is_in_use(bucket):
    def raced(method, path):
        if method == "POST":
            bucket.generations["run/.lock"] = next(bucket.counter)

    bucket.objects["run/.lock"] = b"a killed run's", "2026-01-01T00:00:00.000Z"
    bucket.fault = raced
    with (
        pytest.raises(lock.LockError, match="in use by another run"),
        lock.locked(files.as_path("gs://bucket/run")),
    ):
        pass


def test_a_workdir_in_use_is_refused(cli, llama, tmp_path):
    with lock.locked(files.as_path(tmp_path)):
        status, _, log = cli(*tiny.flags(llama, tmp_path))
    assert status == 2, log
    assert "in use" in log


def contents(workdir):
    return {path: path.read_bytes() for path in workdir.glob("d2m1/**/*") if path.is_file()}


def test_a_report_beside_a_run_changes_no_result(stand_in, cli, llama, tmp_path, monkeypatch):
    assert cli(*tiny.flags(llama, tmp_path))[0] == 0
    monkeypatch.setattr("permsnr_jax.workdir.stamp.RULES", 99)
    before = contents(tmp_path)
    with lock.locked(files.as_path(tmp_path)):
        status, output, log = cli("--mode=report", "--workdir", tmp_path)
    assert status == 0, log
    assert contents(tmp_path) == before
    assert "in use by another run, so its results are reported as they are stored" in log
    assert "tiny-1B" in output
    assert "marked by earlier rules" in output
    assert "marked by earlier rules" not in cli("--mode=report", "--workdir", tmp_path)[1]


@pytest.mark.parametrize("successor", ["is running", "has finished"])
def test_a_stalled_holder_of_a_lease_writes_nothing_more(
    successor, stand_in, cli, llama, bucket, monkeypatch
):
    outcomes, left = StandIn.run, {}

    def stalling(*arguments):
        bucket.fault = lambda _, path: 400 if path.endswith(lock.LOCK) else None
        threading.Event().wait(lock.STALE_SECONDS)
        bucket.objects["run/.lock"] = b"the successor's", bucket.objects["run/.lock"][1]
        bucket.generations["run/.lock"] = next(bucket.counter)
        if successor == "has finished":
            del bucket.objects["run/.lock"]
        left.update(bucket.objects)
        bucket.fault = lambda *_: None
        return outcomes(*arguments)

    monkeypatch.setattr(StandIn, "run", stalling)
    status, _, log = cli(*tiny.flags(llama, "gs://bucket/run"))
    assert bucket.objects == left
    assert status == 75, log
    assert "another run has taken over" in log


def test_only_what_the_lock_gives_can_write_to_a_workdir():
    package = Path(ps.__file__).parent
    writes = re.compile(r"\b(files\.(write_\w+|remove\w*|copy_folder)|save_arrays|Writer|Store)\(")
    sources = [*package.glob("study/*.py"), *package.glob("workdir/*.py")]
    found = {path.name for path in sources if writes.search(path.read_text())}
    assert found == {"lock.py", "store.py", "writer.py"}
