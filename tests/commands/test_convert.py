import errno
import os

import pytest

import permsnr_jax as ps
from permsnr_jax.models.weights import SafetensorsReader
from tests.support import tiny


def test_a_failed_read_keeps_an_earlier_conversion(cli, llama, tmp_path, monkeypatch):
    arguments = ["--mode=convert", f"--config.models={llama}", f"--workdir={tmp_path}"]
    target = cli(*arguments)[1].strip()
    assert cli(*arguments, "--config.dtype=bfloat16")[0] == 0
    expected = ps.load(target).pool([[5, 6]])

    def failing(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(SafetensorsReader, "__call__", failing)
    status, _, log = cli(*arguments)
    assert status == 1, log
    assert "Input/output error" in log
    assert (ps.load(target).pool([[5, 6]]) == expected).all()
    assert not list(tmp_path.rglob("*.partial"))


def test_a_checkpoint_that_is_saved_over_is_not_converted(cli, own_llama, tmp_path, monkeypatch):
    read = SafetensorsReader.__call__
    monkeypatch.setattr(
        SafetensorsReader, "__call__", lambda *a: tiny.write(own_llama, "llama", 5) and read(*a)
    )
    status, output, log = cli(
        "--mode=convert", f"--config.models={own_llama}", "--workdir", tmp_path
    )
    assert status == 1, log
    assert output == ""
    assert "its files changed" in log
    with pytest.raises(ps.ModelError, match="its files changed"):
        ps.load(own_llama)
