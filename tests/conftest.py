import collections
import gc
import os
import random
import shutil

# Before JAX is imported. Child processes inherit these, and later runs reuse compiled programs.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle threads spin, and starve other workers
os.environ.setdefault("OMP_NUM_THREADS", "1")
_CACHE = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
os.environ.setdefault("PERMSNR_TEST_CACHE", os.path.join(_CACHE, "permsnr_jax-tests"))
os.environ.setdefault("HF_HOME", os.path.join(_CACHE, "huggingface"))
os.environ["XDG_CACHE_HOME"] = os.environ["PERMSNR_TEST_CACHE"]
# Without credentials, so that gcsfs looks for no metadata server. `bucket` gives it an address.
os.environ |= {"FSSPEC_GCS": '{"token": "anon"}', "STORAGE_EMULATOR_HOST": "127.0.0.1:9"}

from jaxtyping import install_import_hook

# Shape annotations are checked as each function is traced.
_SHAPED = ["models.decoder", "models.parts", "models.experts", "analysis.snr", "analysis.controls"]
_SHAPED += [
    f"engine.{m}" for m in ("attention", "decode", "packing", "pages", "prefill", "sampler")
]
_SHAPED += ["engine.fused", "engine.tree_attention"]
install_import_hook([f"permsnr_jax.{name}" for name in _SHAPED], "beartype.beartype")

import hypothesis
import jax
import pytest
from huggingface_hub import constants

from permsnr_jax import main
from permsnr_jax.commands import backends, process
from permsnr_jax.engine.scheduler import Scheduler
from permsnr_jax.report import writing
from permsnr_jax.workdir import lock
from tests.support import servers, tiny
from tests.support.stand_in import StandIn

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
process.keep_compiled_programs()
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=100, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_report_header():
    return f"PERMSNR_SEED={tiny.SEED}"


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    cases = collections.defaultdict(list)
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            cases[item.originalname, *sampled.args].append(item)
    for (name, count), group in cases.items():
        for item in random.Random(f"{name} {tiny.SEED}").sample(group, len(group))[count:]:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="module")
def quick_collection():
    """A run collects garbage after each model, and need not walk through every library for it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def release_programs(request):
    """A parity case's programs take about 600 of the 65,530 memory maps that Linux allows."""
    yield
    if all(map(request.node.get_closest_marker, ("slow", "parity"))):
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny checkpoint that tests must not change."""
    return tiny.write(tmp_path_factory.mktemp("models") / "tiny-1B", "llama")


@pytest.fixture
def own_llama(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "own-llama")


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(backends, "JaxBackend", StandIn)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with servers.hub() as server:
        servers.point_at(monkeypatch, server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home" / "hub"))
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_TOKEN", "hf_wrong")
        yield server


@pytest.fixture
def bucket(monkeypatch):
    with servers.bucket() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
        monkeypatch.setattr(lock, "STALE_SECONDS", 1.0)
        yield server


@pytest.fixture
def pauses(monkeypatch):
    """The prompts whose responses are paused, once for each time."""
    paused, plan = [], Scheduler.plan

    def recording(self):
        planned = plan(self)
        paused.extend(planned.paused)
        return planned

    monkeypatch.setattr(Scheduler, "plan", recording)
    return paused


@pytest.fixture
def cli(capsys, monkeypatch):
    """Calls the real entry point. Of the report's files, only results.csv unless `figures`."""

    def call(*arguments, figures=False):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            if not figures:
                patch.setattr(writing, "write_files", lambda *_: None)
            status = main.main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return call
