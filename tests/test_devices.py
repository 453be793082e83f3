"""What a first run on a GPU meets, on mock devices."""

import ctypes
import json
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import tiny
from stand_in import StandIn

import permsnr_jax as ps
from permsnr_jax.backend import Request, workload
from permsnr_jax.commands import backends, devices
from permsnr_jax.engine import memory, stream, tracing
from permsnr_jax.engine.platforms import GPU
from permsnr_jax.engine.prefill import Measured
from permsnr_jax.engine.shapes import GIB, make_shapes
from permsnr_jax.models.families import read_architecture


@pytest.fixture
def idle_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "_GPU_FILES", str(tmp_path / "nvidia[0-9]*"))


@pytest.fixture
def torch_finds(monkeypatch):
    """Sets the device that torch sees. The list has the dtype of each model that it then loads."""
    pytest.importorskip("torch")
    loaded = []

    def load(checkpoint, dtype, batch):
        loaded.append(dtype)
        return StandIn(None).load(SimpleNamespace(architecture=checkpoint.architecture), None)

    monkeypatch.setattr(backends, "TransformersModel", load)
    return lambda name: monkeypatch.setattr(devices, "_torch_device", lambda: name) or loaded


def test_a_runs_first_line_names_its_devices(stand_in, cli, llama, tmp_path):
    for orderings in (4, 2):  # the second has a warning to give
        status, _, log = cli(*tiny.flags(llama, tmp_path, task__orderings=orderings))
        assert (status, log.splitlines()[0]) == (0, "running through JAX on 4 x cpu in float32")
    assert ps.open_workdir(tmp_path).summary()["device"] == "4 x cpu"


def test_a_gpu_that_goes_unused_is_pointed_out(
    stand_in, idle_gpu, torch_finds, cli, llama, tmp_path
):
    assert "GPU, but JAX runs on the CPU" in cli(*tiny.flags(llama, tmp_path / "a"))[2]
    for device, warns in {"cpu": True, "H100": False}.items():
        torch_finds(device)
        log = cli(*tiny.flags(llama, tmp_path / device, backend="transformers"))[2]
        assert ("GPU, but torch runs on the CPU" in log, "but JAX" in log) == (warns, False)


def test_torch_has_its_own_dtype_and_device(torch_finds, cli, llama, own_llama, tmp_path):
    loaded, workdir = torch_finds("H100"), tmp_path / "run"
    status, _, log = cli(*tiny.flags(llama, workdir, backend="transformers"))
    assert (status, log.splitlines()[0]) == (0, "running through torch on H100 in bfloat16")
    summary = ps.open_workdir(workdir).summary()
    assert (loaded, summary["dtype"], summary["device"]) == (["bfloat16"], "bfloat16", "H100")
    assert json.loads((workdir / "manifest.json").read_text())["devices"]["kind"] == "H100"

    assert cli("--workdir", workdir, f"--config.models={llama},{own_llama}")[0] == 0
    ps.load(llama, backend="transformers")
    torch_finds("cpu")  # results that exist keep their dtype
    assert cli("--workdir", workdir, "--config.task.problems=7")[0] == 0
    assert loaded == ["bfloat16"] * 5
    status, _, log = cli("--workdir", workdir, "--config.dtype=float32")
    assert (status, log.count("\n"), "in bfloat16; use dtype=auto" in log) == (2, 1, True)


def test_torch_is_asked_in_a_process_of_its_own(tmp_path, monkeypatch):
    cuda = "is_available=lambda: True, get_device_name=lambda: 'H100'"
    (tmp_path / "torch.py").write_text(f"import types; cuda = types.SimpleNamespace({cuda})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert devices._torch_device.__wrapped__() == "H100"
    (tmp_path / "torch.py").write_text("raise ImportError('undefined symbol')")
    with pytest.raises(ps.ModelError, match="ImportError: undefined symbol"):
        devices._torch_device.__wrapped__()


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
    for call in (lambda: gpus(2), devices._torch_device.__wrapped__):
        with pytest.raises(ps.UsageError, match="overwritten each other"):
            call()


def free_gib(monkeypatch, stats, on_card):
    class Driver:
        def __init__(self, name):
            if on_card is None:
                raise OSError(name)

        def __getattr__(self, name):
            return lambda *_: 0

        def cuMemGetInfo_v2(self, free, total):
            free[0] = on_card * GIB

    in_bytes = stats and {name: value * GIB for name, value in stats.items()}
    card = SimpleNamespace(
        platform="gpu", device_kind="H100", local_hardware_id=0, memory_stats=lambda: in_bytes
    )
    monkeypatch.setattr(ctypes, "CDLL", Driver)
    monkeypatch.setattr(jax, "device_put", lambda x, _: jax.numpy.zeros(()))
    monkeypatch.setattr(memory, "gpu_memory_share", lambda: 0.9)
    return memory.free_memory(card) / GIB


@pytest.mark.parametrize(
    ("stats", "on_card", "expected"),
    [
        ({"bytes_limit": 72, "bytes_in_use": 2, "pool_bytes": 72}, 7, 70),  # the card is ours
        ({"bytes_limit": 72, "bytes_in_use": 2, "pool_bytes": 40}, 0, 38),  # another process
        ({"bytes_limit": 72, "bytes_in_use": 0, "pool_bytes": 0}, 30, 27),  # and no preallocation
        ({"bytes_limit": 72, "bytes_in_use": 2}, None, 70),
        (None, 50, 45),
    ],
)
def test_a_gpu_is_planned_with_what_is_free_on_it(stats, on_card, expected, monkeypatch):
    assert free_gib(monkeypatch, stats, on_card) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("free", "of_free", "share"),
    [
        ([79], True, "0.9"),
        ([79, 40], True, "0.45"),
        ([72], True, "0.81"),
        ([79, 7], False, "0.9"),
        ([], True, "0.9"),
    ],
)
def test_jax_is_told_to_take_a_share_of_what_is_free(free, of_free, share, monkeypatch):
    retained = []

    class Driver:
        def __getattr__(self, name):
            return lambda *_: 0

        def cuDeviceGetCount(self, count):
            count[0] = len(free)

        def cuDeviceGet(self, card, number):
            card[0] = number

        def cuDevicePrimaryCtxRetain(self, context, card):
            retained.append(card.value)

        def cuDevicePrimaryCtxRelease_v2(self, card):
            retained.remove(card.value)

        def cuMemGetInfo_v2(self, unclaimed, total):
            unclaimed[0], total[0] = free[retained[-1]] * GIB, 80 * GIB

    monkeypatch.setattr(ctypes, "CDLL", lambda name: Driver())
    monkeypatch.setattr(os, "environ", {})
    memory.request_gpu_memory(of_free=of_free)
    assert (os.environ, retained) == ({"XLA_CLIENT_MEM_FRACTION": share}, [])


def test_our_compile_cache_leaves_xlas_own_caches_off():
    from jax._src import compiler

    assert jax.config.values["jax_compilation_cache_dir"], "conftest has turned it on"
    options = compiler.get_compile_options(1, 1).executable_build_options.debug_options
    assert not options.xla_gpu_per_fusion_autotune_cache_dir


@pytest.mark.parametrize(("platform", "most"), [("gpu", 1), ("tpu", 2)])
def test_a_gpu_tunes_one_program_at_a_time(platform, most, monkeypatch):
    running, seen, both = [], set(), threading.Event()

    def compile_one():
        running.append(None)
        seen.add(len(running))
        if len(running) > 1:
            both.set()
        both.wait(0.2 if most == 1 else 30)
        running.pop()

    program = SimpleNamespace(lower=lambda: SimpleNamespace(compile=compile_one))
    monkeypatch.setattr(tracing, "trace_programs", lambda *_: dict.fromkeys("ab", program))
    monkeypatch.setattr(tracing, "usable_cores", lambda: 4)
    mesh = SimpleNamespace(devices=SimpleNamespace(flat=[SimpleNamespace(platform=platform)]))
    tracing.compile_programs(None, mesh, SimpleNamespace(extents=lambda: [None]), None)
    assert max(seen) == most


def test_the_next_tree_is_built_while_a_pass_blocks_the_host(monkeypatch):
    requests = [Request(np.array([1, 2, n])) for n in range(6)]
    arch = read_architecture(tiny.CONFIGS["llama"])
    shapes = make_shapes(workload(requests, 0), arch, GPU, 2, 0)
    built, build_tree, overlapped = threading.Semaphore(0), stream.build_tree, []

    def forward(trees):
        if len(overlapped) < 2:  # the last pass has no next
            overlapped.append(
                built.acquire(timeout=30) and (overlapped or built.acquire(timeout=30))
            )
        return Measured(np.zeros((2, 1, 1, 1)), None)

    monkeypatch.setattr(stream, "build_tree", lambda *given: built.release() or build_tree(*given))
    outcomes = stream.extract(SimpleNamespace(copies=1, forward=forward), shapes, requests)
    assert [outcome.index for outcome in outcomes] == list(range(6))
    assert list(map(bool, overlapped)) == [True, True]


def test_a_gpu_is_never_planned_with_the_hosts_memory(monkeypatch):
    with pytest.raises(ps.UsageError, match="XLA_PYTHON_CLIENT_ALLOCATOR"):
        free_gib(monkeypatch, None, None)


ONE_PLATFORM = """
import jax, numpy as np
from jax._src import xla_bridge
jax.extend.backend.register_backend_factory("mock", xla_bridge.make_cpu_client)
{start}
from permsnr_jax.analysis.on_cpu import on_cpu
from permsnr_jax.analysis.snr import permutation_snr
with on_cpu():
    print(len(permutation_snr(np.arange(24.0).reshape(2, 2, 3, 2))), *xla_bridge.backends())
"""


@pytest.mark.parametrize(("start", "found"), [("", "3 mock cpu"), ("jax.devices()", "3 mock")])
def test_statistics_work_where_jax_is_told_of_one_platform(start, found):
    code = "import jax.extend.backend" + ONE_PLATFORM.format(start=start)
    variables = os.environ | {"JAX_PLATFORMS": "mock"}
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
    assert done.stdout.decode().strip() == found, done.stderr.decode()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"XLA_CLIENT_MEM_FRACTION": "0.9"}),
        ({"XLA_CLIENT_MEM_FRACTION": ".5"}, {"XLA_CLIENT_MEM_FRACTION": ".5"}),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}),
    ],
)
def test_a_gpus_memory_share_is_ours_unless_it_is_set(given, expected, llama, monkeypatch):
    others = {name: value for name, value in os.environ.items() if "MEM_FRACTION" not in name}
    monkeypatch.setattr(os, "environ", others | given)
    ps.load(llama)
    assert {name: value for name, value in os.environ.items() if name not in others} == expected
