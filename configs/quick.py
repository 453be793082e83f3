"""Two small models on a few prompts: three to four minutes on 2 cores, after a 1 GB download.

python -m permsnr_jax.main --config configs/quick.py
"""

from ml_collections import ConfigDict

from permsnr_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.models = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
    )
    config.task.problems = 8
    config.task.orderings = 8
    config.sampling.temperature = 0.0
    config.sampling.max_new_tokens = 256
    return config
