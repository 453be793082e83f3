"""--dry-run: all that can be checked without the devices. It writes no workdir."""

from permsnr_jax.config.fields import Config
from permsnr_jax.models.chat import Chat
from permsnr_jax.models.sampling import resolve_sampling
from permsnr_jax.models.sources import distinct_models, locate_all
from permsnr_jax.study.failures import Failures
from permsnr_jax.study.intervention import Intervention
from permsnr_jax.study.prompts import check_length
from permsnr_jax.study.settings import checked_settings, remark_on


def check_inputs(config: Config, intervene: bool) -> dict[str, str]:
    """Returns the reason for each model that a run would skip."""
    settings, failures = checked_settings(config), Failures()
    remark_on(settings)
    intervention = Intervention(config, settings) if intervene else None
    located = locate_all(distinct_models(config.models), config.tokenizer, config.backend)
    for model, found in located.items():
        with failures.skipping(model):
            checkpoint = found.result()
            checkpoint.announce()
            chat, _ = Chat(checkpoint), checkpoint.lora
            for setting in settings:
                check_length(chat, setting)
            resolve_sampling(config.sampling, checkpoint.generation_config)
            checkpoint.to_download()  # asks for the weights, and takes none
            if intervention:
                intervention.check(checkpoint)
    print(f"{len(located) - len(failures.reasons)} of {len(located)} models can run.")
    return failures.reasons
