"""The paper's whole study: 16 models, three settings, 240,000 prompts, for a GPU or TPU.

python -m permsnr_jax.main --config configs/paper.py
"""

from ml_collections import ConfigDict

from permsnr_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task.settings = ((2, 4), (2, 7), (3, 4))
    return config
