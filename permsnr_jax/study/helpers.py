"""Processes for the work that needs no device. In the engine's own, it would starve the device."""

import importlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from permsnr_jax.io.child import Child, EndedError
from permsnr_jax.models.tokenizer import keep_torch_unloaded

log = logging.getLogger(__name__)

_THREADS = 8  # calls at once, so that a download holds up nothing else
_ATTEMPTS = 2  # in a helper, before this process does the work itself
_VARIABLES = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",  # or JAX's plugin would complain that it has no card
}


def _start() -> None:
    """Imports are slow, and not safe in several threads at once."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # threads' programs then overlap
    keep_torch_unloaded()
    importlib.import_module("permsnr_jax.study.leader")
    importlib.import_module("transformers.models.auto.tokenization_auto")


class Helper(ThreadPoolExecutor):
    """Functions must be safe to run again: if the process dies, a new one takes up its calls."""

    def __init__(self) -> None:
        super().__init__(_THREADS)
        self._child: Child | None = Child(_start, _VARIABLES, _THREADS)
        self._replacing = threading.Lock()

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]:  # type: ignore[override]
        return super().submit(self._call, function, *arguments)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        with self._replacing:
            if self._child:
                self._child.close()
            self._child = None

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        for _ in range(_ATTEMPTS):
            try:
                return self._living().call(function, *arguments)
            except EndedError as ended:
                if self._child is None:
                    raise
                log.warning("a helper died with status %s, so its work is done again", ended)
        return function(*arguments)

    def _living(self) -> Child:
        with self._replacing:
            if self._child is None:
                raise EndedError
            if self._child.has_ended:
                self._child = Child(_start, _VARIABLES, _THREADS)
            return self._child


class Helpers(NamedTuple):
    """One for each kind of work. With fewer processes, kinds share them."""

    tokens: ThreadPoolExecutor  # only this one loads tokenizers
    checks: ThreadPoolExecutor
    files: ThreadPoolExecutor
    results: ThreadPoolExecutor

    @classmethod
    def start(cls, count: int) -> "Helpers":
        """With a count of 0, threads of this process do the work."""
        kinds = range(len(cls._fields))
        helpers = [Helper() if count else ThreadPoolExecutor(_THREADS) for _ in kinds[: count or 1]]
        return cls(*(helpers[kind % len(helpers)] for kind in kinds))

    def close(self) -> None:
        for helper in self:
            helper.shutdown(wait=False, cancel_futures=True)  # an error waits for no download
