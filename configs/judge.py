"""A judge is asked which of two responses is better, in both orders (Zheng et al. 2023).

permsnr --config judge --config.task.file=FILE --config.models=MODEL
"""

from ml_collections import ConfigDict

from permsnr_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task.columns = (
        "after=input,choices=output_1+output_2,answer_number=label",  # LLMBar
        "after=prompt,choices=chosen+rejected,answer_text=chosen",  # RewardBench
        "after=question,choices=response_A+response_B,answer=label",  # JudgeBench
    )
    config.task.reorder = "candidates"
    config.task.design = "cyclic"
    config.task.separator = "\n\n"
    config.prompt.template = (
        "Two responses were written for the request below. Decide which one does what was asked, "
        "correctly and helpfully.\n\n{{ shots }}Request:\n{{ after }}\n\n{{ items }}\n\n"
        "Which response is better? Reply with A, B or tie, and nothing else.\n"
    )
    config.prompt.item = "Response {{ letter }}:\n{{ text }}"
    return config
