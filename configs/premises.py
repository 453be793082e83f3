"""If-then rules from forward to backward order (Chen et al. 2024, arXiv 2402.08939).

Chen et al. grade proofs, and we grade answers.

permsnr --config premises --config.models=MODEL
"""

from ml_collections import ConfigDict

from permsnr_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task.kind = "deduction"
    config.task.settings = tuple((depth, others) for depth in (4, 8, 12) for others in (1, 3))
    config.task.design = "tau"
    config.task.orderings = 20
    config.sampling.temperature = 0.0
    return config
