"""From a model's name to its checkpoint. Each source takes the names that are its own."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from permsnr_jax.io import files
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.sources import converted, folder, hub, twin


def locate(name: str, online: bool = True) -> Checkpoint:
    """Finds a model and fetches its small files. Takes seconds, and downloads no weights."""
    if name.startswith(twin.PREFIX):
        return twin.Twin.of(locate(name.removeprefix(twin.PREFIX), online))
    return hub.find(name, online) or converted.find(name, online) or folder.find(name)


def locate_all(names: Iterable[str]) -> dict[str, Future[Checkpoint]]:
    """All at once, so that one slow answer from the hub holds up no other."""
    with ThreadPoolExecutor(16) as pool:
        return {name: pool.submit(locate, name) for name in names}


def is_on_hub(name: str) -> bool:
    return hub.hub_id(name.removeprefix(twin.PREFIX)) is not None


def distinct_models(models: tuple[str, ...]) -> list[str]:
    """One spelling for each folder: a model counted twice would inflate every correlation."""
    found: dict[str, str] = {}
    for name in models:
        source = name.removeprefix(twin.PREFIX)
        prefix = name[: len(name) - len(source)]
        if is_on_hub(source) or files.is_remote(source):
            found.setdefault(name.rstrip("/"), name.rstrip("/"))
        else:
            key = prefix + os.path.realpath(os.path.expanduser(source))
            found.setdefault(key, name.rstrip("/") or name)
    return list(found.values())
