"""The real gcsfs, against a stand-in bucket on loopback that grants rights on objects alone."""

import pytest

from permsnr_jax.io import files
from tests.support import servers, tiny

RUN = "gs://bucket/run"


@pytest.mark.slow
def test_a_bucket_holds_workdirs_and_converted_checkpoints(cli, llama, bucket, tmp_path):
    for _ in range(2):
        status, output, log = cli(
            "--mode=convert", f"--config.models={llama}", "--workdir=gs://bucket"
        )
        assert status == 0, log
        assert output[:5] == "gs://"
    for model, workdir in ((output.strip(), RUN), (llama, tmp_path)):
        assert cli(*tiny.flags(model, workdir))[0] == 0
    tiny.assert_same_results(RUN, tmp_path)
    assert all(path.partition("/b/bucket")[2].startswith("/o") for _, path in bucket.requests)


def test_a_restart_lists_once_for_each_result_and_reads_no_states(
    stand_in, cli, llama, own_llama, bucket
):
    flags = tiny.flags([llama, own_llama, f"random:{llama}"], RUN, task__settings="d2m1,d1m3")
    assert cli(*flags)[0] == 0
    chunks = {name: stored for name, stored in bucket.objects.items() if "/chunks/" in name}
    bucket.requests.clear()
    assert cli(*flags)[0] == 0
    assert bucket.requests.count(("GET", "/storage/v1/b/bucket/o")) <= 6
    below = [path for _, path in bucket.requests if "/pooled" in path or "/chunks" in path]
    assert sorted(path.partition("/o/")[2] for path in below) == sorted(chunks)
    assert chunks.items() <= bucket.objects.items()


@pytest.mark.lowest
def test_damage_in_a_bucket_is_recomputed(stand_in, cli, llama, bucket, tmp_path):
    for workdir in (RUN, tmp_path):
        assert cli(*tiny.flags(llama, workdir))[0] == 0
    states, record = (
        next(name for name in bucket.objects if part in name)
        for part in ("pooled/000001/mean/0.", "chunks/000003")
    )
    for name in (states, record):
        bucket.objects[name] = b"{", bucket.objects[name][1]
    assert cli(*tiny.flags(llama, RUN))[2].count("is damaged") == 2
    tiny.assert_same_results(RUN, tmp_path)


def test_passing_faults_are_retried(bucket):
    faults, path = [429, None, 503, None, servers.DROP], files.as_path(f"{RUN}/file")
    bucket.fault = lambda *_: faults.pop(0) if faults else None
    files.write_file(path, "text")
    assert (files.read_bytes(path), files.listing(path.parent)) == (b"text", ["file"])
    assert not faults


def test_a_refused_read_is_no_damage(stand_in, cli, llama, bucket):
    assert cli(*tiny.flags(llama, RUN))[0] == 0
    before = dict(bucket.objects)
    bucket.fault = lambda _, path: 400 if path.endswith("000002.json") else None
    status, _, log = cli(*tiny.flags(llama, RUN))
    assert status == 75, log
    assert "Traceback" not in log
    assert "nothing was deleted" in log
    assert before.keys() == bucket.objects.keys()


@pytest.mark.parametrize("name", ["bucket", "absent"])
def test_a_bucket_that_cannot_be_written_is_bad_usage(cli, llama, bucket, name):
    bucket.fault = lambda method, _: 403 if (method, name) == ("POST", "bucket") else None
    status, _, log = cli(*tiny.flags(llama, f"gs://{name}/run"))
    assert status == 2, log
    assert log.count("\n") == 1, log
    assert "Storage Object User" in log
