"""Whatever goes wrong with one model, the others still run."""

import contextlib
import logging
from collections.abc import Iterator

from permsnr_jax.errors import ModelError, StorageError, UsageError, one_line

log = logging.getLogger(__name__)


def reason(error: Exception) -> str:
    unforeseen = f"{type(error).__name__}: {one_line(error)}; --verbose shows where"
    return str(error) if isinstance(error, ModelError) else unforeseen


class Failures:
    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}  # by model

    @contextlib.contextmanager
    def skipping(self, model: str, is_finished: bool = False) -> Iterator[None]:
        try:
            yield
        except (UsageError, StorageError):
            raise
        except Exception as error:
            log.debug("%s failed", model, exc_info=True)
            if not is_finished:  # a finished model whose folder has gone has not failed
                self.reasons[model] = reason(error)
                log.error("skipping %s: %s", model, self.reasons[model])
