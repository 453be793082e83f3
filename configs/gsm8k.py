"""GSM8K as published: a story's sentences are reordered, and its question stays last.

permsnr --config gsm8k --config.task.file=FILE --config.models=MODEL
"""

from ml_collections import ConfigDict

from permsnr_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task.columns = (("lines", "question"), ("answer", "answer"))
    config.task.split = "sentences"
    config.task.separator = " "
    return config
