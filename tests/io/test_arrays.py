import errno
import os

import numpy as np
import pytest

from permsnr_jax.io import arrays, files


def test_an_array_in_several_files_reads_as_orbax_reads_it(tmp_path, monkeypatch):
    import ml_dtypes
    import numpy as np
    import orbax.checkpoint as ocp
    from etils import epath

    monkeypatch.setattr(arrays, "FILE_BYTES", 50)
    array, folder = (
        np.arange(70).reshape(7, 10).astype(ml_dtypes.bfloat16),
        epath.Path(tmp_path / "a"),
    )
    arrays.save_arrays(folder, {"x": array})
    assert len(list((folder / "x").glob("*.0"))) == 3
    found = arrays.load_array(folder, "x", arrays.checksum(array), "")
    assert found.tobytes() == ocp.PyTreeCheckpointer().restore(folder)["x"].tobytes()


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
