"""If-then deduction in place of function composition: a few minutes on 2 cores.

python -m permsnr_jax.main --config configs/deduction.py
"""

from ml_collections import ConfigDict

from permsnr_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.models = ("HuggingFaceTB/SmolLM2-360M-Instruct",)
    config.task.kind = "deduction"
    config.task.problems = 16
    config.task.orderings = 6
    config.sampling.max_new_tokens = 32
    config.controls.forced_choice = True
    return config
