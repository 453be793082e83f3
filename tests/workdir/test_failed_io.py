"""A read or a write that fails costs nothing that was committed."""

import errno
import itertools
import os
import resource
import shutil

import pytest

from tests.support import tiny
from tests.support.workdirs import CALLS, SMALL, committed, copied

ERRORS = (errno.EIO, errno.ENOSPC, errno.EMFILE)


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
