"""The devices that a run finds and names, on mock devices."""

import json
from types import SimpleNamespace

import jax
import pytest

import permsnr_jax as ps
from permsnr_jax.commands import backends, devices
from tests.support import tiny
from tests.support.stand_in import StandIn


@pytest.fixture
def idle_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "GPU_FILES", str(tmp_path / "nvidia[0-9]*"))


@pytest.fixture
def torch_finds(monkeypatch):
    """Sets the device that torch sees. The list has the dtype of each model that it then loads."""
    pytest.importorskip("torch")
    loaded = []

    def load(checkpoint, dtype, batch):
        loaded.append(dtype)
        return StandIn(None).load(checkpoint, None, dtype, None)

    monkeypatch.setattr(backends, "TransformersModel", load)
    return lambda name: monkeypatch.setattr(devices, "torch_device", lambda: name) or loaded


def test_a_runs_first_line_names_its_devices(stand_in, cli, llama, tmp_path):
    for orderings in (4, 2):  # the second has a warning to give
        status, _, log = cli(*tiny.flags(llama, tmp_path, task__orderings=orderings))
        assert status == 0, log
        assert log.splitlines()[0] == "running through JAX on 4 x cpu in float32", log
    assert ps.open_workdir(tmp_path).summary()["device"] == "4 x cpu"


def test_a_gpu_that_goes_unused_is_pointed_out(
    stand_in, idle_gpu, torch_finds, cli, llama, tmp_path
):
    assert "GPU, but JAX runs on the CPU" in cli(*tiny.flags(llama, tmp_path / "a"))[2]
    for device, warns in {"cpu": True, "H100": False}.items():
        torch_finds(device)
        log = cli(*tiny.flags(llama, tmp_path / device, backend="transformers"))[2]
        assert ("GPU, but torch runs on the CPU" in log) == warns, log
        assert "but JAX" not in log


def test_torch_has_its_own_dtype_and_device(torch_finds, cli, llama, own_llama, tmp_path):
    loaded, workdir = torch_finds("H100"), tmp_path / "run"
    status, _, log = cli(*tiny.flags(llama, workdir, backend="transformers"))
    assert status == 0, log
    assert log.splitlines()[0] == "running through torch on H100 in bfloat16", log
    summary = ps.open_workdir(workdir).summary()
    assert (loaded, summary["dtype"], summary["device"]) == (["bfloat16"], "bfloat16", "H100")
    assert json.loads((workdir / "manifest.json").read_text())["devices"]["kind"] == "H100"

    assert cli("--workdir", workdir, f"--config.models={llama},{own_llama}")[0] == 0
    ps.load(llama, backend="transformers")
    torch_finds("cpu")  # results that exist keep their dtype
    assert cli("--workdir", workdir, "--config.task.problems=7")[0] == 0
    assert loaded == ["bfloat16"] * 5
    status, _, log = cli("--workdir", workdir, "--config.dtype=float32")
    assert status == 2, log
    assert log.count("\n") == 1, log
    assert "in bfloat16; use dtype=auto" in log


def test_torch_is_asked_in_a_process_of_its_own(tmp_path, monkeypatch):
    cuda = "is_available=lambda: True, get_device_name=lambda: 'H100'"
    (tmp_path / "torch.py").write_text(f"import types; cuda = types.SimpleNamespace({cuda})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert devices.torch_device.__wrapped__() == "H100"
    (tmp_path / "torch.py").write_text("raise ImportError('undefined symbol')")
    with pytest.raises(ps.ModelError, match="ImportError: undefined symbol"):
        devices.torch_device.__wrapped__()


def test_two_versions_of_nccl_are_refused_where_it_is_loaded(tmp_path, monkeypatch):
    def gpus(count):
        card = SimpleNamespace(platform="gpu", device_kind="H100")
        monkeypatch.setattr(jax, "local_devices", lambda: [card] * count)
        return devices.for_jax("bfloat16").device

    for version in (13, 12):
        assert gpus(2) == "2 x H100"
        (folder := tmp_path / str(version) / f"nvidia_nccl_cu{version}-2.0.dist-info").mkdir(
            parents=True
        )
        (folder / "METADATA").write_text(f"Name: nvidia-nccl-cu{version}\nVersion: 2.0\n")
        monkeypatch.syspath_prepend(folder.parent)
    assert gpus(1) == "1 x H100"
    for call in (lambda: gpus(2), devices.torch_device.__wrapped__):
        with pytest.raises(ps.UsageError, match="overwritten each other"):
            call()
