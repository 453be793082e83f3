"""Labelling a text after four examples, in all 24 orders (Lu et al. 2022, arXiv 2104.08786).

permsnr --config fewshot --config.task.file=FILE --config.models=MODEL
"""

from ml_collections import ConfigDict

from permsnr_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task.columns = "after=text,answer=label"
    config.task.reorder = "shots"
    config.task.orderings = 24
    config.task.score = "loglik"
    config.prompt.shots = 4
    config.prompt.template = "{{ shots }}Text: {{ after | trim }}\nLabel:"
    config.prompt.chat = False
    config.sampling.max_new_tokens = 0
    return config
