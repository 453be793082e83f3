import os
import subprocess
import sys

import pytest

ONE_PLATFORM = """
import jax, numpy as np
from jax._src import xla_bridge
jax.extend.backend.register_backend_factory("mock", xla_bridge.make_cpu_client)
{start}
from permsnr_jax.analysis.by_layer import on_cpu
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
