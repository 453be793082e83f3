import os
import subprocess
import sys

import jax
import pytest

from tests.support import tiny
from tests.support.workdirs import SMALL


def test_our_compile_cache_leaves_xlas_own_caches_off():
    from jax._src import compiler

    assert jax.config.values["jax_compilation_cache_dir"], "conftest has turned it on"
    options = compiler.get_compile_options(1, 1).executable_build_options.debug_options
    assert not options.xla_gpu_per_fusion_autotune_cache_dir


@pytest.mark.slow
def test_a_run_outlives_the_reader_of_its_output(llama, tmp_path):
    fields = SMALL | {"sampling__max_new_tokens": 0, "controls__snr": False}
    process = tiny.start(tiny.flags(llama, tmp_path, **fields))
    process.stdout.close()
    process.stderr.close()
    assert process.wait(120) == 0
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "cores"), ({"XLA_FLAGS": "--xla_force_host_platform_device_count=3"}, "3")],
)
def test_import_starts_no_backend_and_cpu_devices_follow_cores(variables, expected):
    code = (
        "import sys, permsnr_jax as ps; assert 'jax' not in sys.modules\n"
        "[getattr(ps, name) for name in ps.__all__]\n"
        "import jax; from permsnr_jax.engine.mesh import *\n"
        "assert not jax._src.xla_bridge.backends_are_initialized()\n"
        "assert 'torch' not in sys.modules\n"
        f"request_cpu_devices(); cores = usable_cores()\n"
        f"assert len(jax.devices('cpu')) == {expected}"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr == ""


@pytest.mark.newest
def test_the_command_never_imports_torch(llama, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "permsnr_jax.main", "--mode=plan"]
    done = subprocess.run([*command, *tiny.flags(llama, tmp_path)], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0, done.stderr[-2000:]
    assert "tokenizers" in imported
    assert "torch._C" not in imported
