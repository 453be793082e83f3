"""A checkpoint whose files change while it is in use."""

import os

import pytest

from permsnr_jax.models.sources import locate
from permsnr_jax.models.weights import SafetensorsReader
from tests.support import tiny


@pytest.mark.parametrize("when", ["before it is read", "while it is read"])
def test_a_checkpoint_that_is_saved_over_joins_no_chunks(
    when, cli, llama, own_llama, tmp_path, monkeypatch
):
    fields, workdir = {"sampling__max_new_tokens": 0, "controls__snr": False}, tmp_path / "run"
    assert cli(*tiny.flags(own_llama, workdir, **fields))[0] == 0
    chunks, read = set(workdir.glob("*/own*/chunks/*")), SafetensorsReader.__call__
    saves = [tiny.write(tmp_path / "later", "llama", seed=5) / "model.safetensors"]

    def reading(*arguments):
        if saves:
            saves.pop().replace(own_llama / "model.safetensors")
        return read(*arguments)

    monkeypatch.setattr(SafetensorsReader, "__call__", reading)
    models = [llama, own_llama] if when == "before it is read" else own_llama
    status, _, log = cli(*tiny.flags(models, workdir, task__problems=8, **fields))
    assert set(workdir.glob("*/own*/chunks/*")) == chunks
    assert status == 1, log
    assert "its files changed while it was in use" in log


def test_files_that_keep_their_content_have_not_changed(own_llama):
    checkpoint = locate(str(own_llama))
    fingerprint = checkpoint.fingerprint
    os.utime(own_llama / "model.safetensors")
    with checkpoint.unchanged():
        assert locate(str(own_llama)).fingerprint == fingerprint
