"""A request with several functions to call, which are listed in each cyclic order.

permsnr --config tools --config.task.file=FILE --config.models=MODEL
"""

from ml_collections import ConfigDict

from permsnr_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task.columns = (
        "messages=question,tools=function",  # BFCL
        "messages=messages,tools=tools",  # OpenAI's form
    )
    config.task.reorder = "tools"
    config.task.design = "cyclic"
    return config
