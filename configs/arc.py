"""ARC, with its options in each cyclic order (Zheng et al. 2024, arXiv 2309.03882).

permsnr --config arc --config.task.file=FILE --config.models=MODEL
"""

from ml_collections import ConfigDict

from permsnr_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task.columns = (
        "after=question,choices=choices,answer=answerKey",  # the hub's layout
        "after=question.stem,choices=question.choices,answer=answerKey",  # AI2's
    )
    config.task.reorder = "choices"
    config.task.design = "cyclic"
    config.task.score = "loglik"
    config.prompt.template = (
        "The following are multiple choice questions (with answers).\n\n"
        "{{ shots }}{{ after | trim }}\n{{ items }}\nAnswer:"
    )
    config.prompt.item = "{{ letter }}. {{ text | trim }}"
    config.prompt.chat = False
    config.sampling.max_new_tokens = 0
    return config
