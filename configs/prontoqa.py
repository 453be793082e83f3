"""ProntoQA, or ProofWriter in its layout: the context's sentences are reordered.

permsnr --config prontoqa --config.task.file=FILE --config.models=MODEL
"""

from ml_collections import ConfigDict

from permsnr_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task.columns = (
        ("lines", "context"),
        ("after", "question"),
        ("choices", "options"),
        ("answer", "answer"),
    )
    config.task.split = "sentences"
    config.task.separator = " "
    return config
