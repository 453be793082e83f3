"""Four small models with every control: under an hour on 2 cores, after a 2 GB download.

python -m permsnr_jax.main --config configs/laptop.py
"""

from ml_collections import ConfigDict

from permsnr_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.models = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "openai-community/gpt2",
        "distilbert/distilgpt2",
    )
    config.task.problems = 12
    config.task.orderings = 8
    config.sampling.max_new_tokens = 192
    config.controls.forced_choice = True
    config.controls.poolings = ("without_first", "rules", "question", "last_token")
    return config
