"""MMLU, with its options in each cyclic order (Zheng et al. 2024, arXiv 2309.03882).

In the original order, the prompt and the scores are those of lm-evaluation-harness.

permsnr --config mmlu --config.task.file=FILE --config.models=MODEL
"""

from ml_collections import ConfigDict

from permsnr_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task.columns = (
        "after=question,choices=choices,answer_index=answer",  # the hub's layout
        "after=0,choices=1+2+3+4,answer=5",  # the original CSV files
    )
    config.task.reorder = "choices"
    config.task.design = "cyclic"
    config.task.score = "loglik"
    config.prompt.template = (
        "The following are multiple choice questions (with answers) about "
        "{{ subject | replace('_', ' ') }}.\n\n{{ shots }}{{ after | trim }}\n{{ items }}\nAnswer:"
    )
    config.prompt.item = "{{ letter }}. {{ text }}"
    config.prompt.chat = False
    config.sampling.max_new_tokens = 0
    config.report.by = "subject"
    return config
