"""FOLIO as published: the premises are reordered.

permsnr --config folio --config.task.file=FILE --config.models=MODEL
"""

from ml_collections import ConfigDict

from permsnr_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task.columns = (
        ("lines", "premises"),
        ("after", "conclusion"),
        ("answer", "label"),
        ("choices", "True|False|Uncertain"),
    )
    config.prompt.suffix = "Given the premises, is this last statement True, False or Uncertain?"
    return config
