"""The document that holds the answer, at five positions (Liu et al. 2023, arXiv 2307.03172).

permsnr --config nq --config.task.file=FILE --config.models=MODEL
"""

from ml_collections import ConfigDict

from permsnr_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task.columns = "lines=ctxs,needed=ctxs.isgold,after=question,answer=answers"
    config.task.design = "positions"
    config.task.orderings = 5
    config.task.score = "contains"
    config.prompt.template = (
        "Write a high-quality answer for the given question using only the provided search "
        "results (some of which might be irrelevant).\n\n"
        "{{ shots }}{{ items }}\n\nQuestion: {{ after }}\nAnswer:"
    )
    config.prompt.item = "Document [{{ number }}](Title: {{ title }}) {{ text }}"
    config.sampling.max_new_tokens = 100
    return config
