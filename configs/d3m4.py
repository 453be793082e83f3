"""The paper's 16 models at depth 3 with 4 distractors: 80,000 prompts, for a GPU or TPU.

python -m permsnr_jax.main --config configs/d3m4.py
"""

from ml_collections import ConfigDict

from permsnr_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task.settings = ((3, 4),)
    return config
