"""Which devices JAX and torch find, and what that means for a run."""

import functools
import glob
import logging
import subprocess
import sys
from importlib import metadata

import jax

from permsnr_jax.backend import Placement
from permsnr_jax.errors import ModelError, UsageError, one_line

log = logging.getLogger(__name__)

GPU_FILES = "/dev/nvidia[0-9]*"  # a machine with an NVIDIA card has one for each
_ASK_TORCH = """import torch
print(torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu")"""


def for_jax(dtype: str) -> Placement:
    """`dtype` is resolved already."""
    devices = jax.local_devices()
    if devices[0].platform == "gpu" and len(devices) > 1:
        _refuse_two_nccls()
    return Placement("JAX", f"{len(devices)} x {devices[0].device_kind}", dtype)


def for_torch(dtype: str) -> Placement:
    """torch may see a GPU where JAX does not, and the other way round."""
    device = torch_device()
    automatic = "float32" if device == "cpu" else "bfloat16"
    return Placement("torch", device, automatic if dtype == "auto" else dtype)


def warn_of_idle_gpu(placement: Placement) -> None:
    if placement.device.endswith("cpu") and glob.glob(GPU_FILES):
        fixes = {
            "JAX": "install the cuda13 or cuda12 extra, or unset JAX_PLATFORMS",
            "torch": "install a build of torch for the driver's version of CUDA",
        }
        log.warning(
            "this machine has a GPU, but %s runs on the CPU; %s",
            *(placement.library, fixes[placement.library]),
        )


@functools.cache
def torch_device() -> str:
    """The card's name, or "cpu". Asked in another process: torch is never loaded beside JAX."""
    _refuse_two_nccls()
    asked = subprocess.run([sys.executable, "-P", "-c", _ASK_TORCH], capture_output=True, text=True)
    if asked.returncode:
        cause = one_line(asked.stderr.strip().rpartition("\n")[2], 150)
        raise ModelError(f"torch does not start ({cause}); install the transformers extra")
    return asked.stdout.splitlines()[-1]


def _refuse_two_nccls() -> None:
    """Both packages own libnccl.so.2, which torch always loads, and JAX for several GPUs."""
    if all(any(metadata.distributions(name=f"nvidia-nccl-cu{v}")) for v in (12, 13)):
        raise UsageError(
            "nvidia-nccl-cu12 and nvidia-nccl-cu13 have overwritten each other; in a new "
            "environment, install JAX and torch for the same version of CUDA"
        )
