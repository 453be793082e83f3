"""From a model's name to its checkpoint. Each source recognises its own kind of name."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from permsnr_jax.errors import ModelError
from permsnr_jax.io import files
from permsnr_jax.models.catalog import SERVER, SET, split_prefix
from permsnr_jax.models.checkpoint import Checkpoint, Tokenizer, has_tokenizer
from permsnr_jax.models.sources import adapter, converted, folder, hub, twin


def locate(
    name: str, online: bool = True, tokenizer: str | None = None, backend: str = "jax"
) -> Checkpoint:
    """Finds a model and fetches its small files. Takes seconds, and downloads no weights."""
    if name.startswith(SERVER):
        raise ModelError("a server gives no weights or hidden states; use a local model for this")
    if name.startswith(SET):
        return replace(locate(name.removeprefix(SET), online, tokenizer, backend), reads_sets=True)
    if name.startswith(twin.PREFIX):
        original = locate(name.removeprefix(twin.PREFIX), online, tokenizer, backend)
        return twin.Twin.of(original)
    found = (
        hub.find(name, online)
        or converted.find(name, online)
        or adapter.find(name, online)
        or folder.find(name)
    )
    return replace(found, borrowed=_borrowed(found, tokenizer, online), asked_backend=backend)


def locate_all(
    names: Iterable[str], tokenizer: str | None = None, backend: str = "jax"
) -> dict[str, Future[Checkpoint]]:
    """All at once, so that one slow answer from the hub holds up no other."""
    with ThreadPoolExecutor(16) as pool:
        return {name: pool.submit(locate, name, True, tokenizer, backend) for name in names}


def _borrowed(checkpoint: Checkpoint, field: str | None, online: bool) -> Tokenizer | None:
    """A tokenizer from elsewhere: the parent folder's, else the base's, else the config's."""
    own_folder = checkpoint.own_folder
    if has_tokenizer(own_folder):
        return Tokenizer(checkpoint.name, own_folder) if own_folder != checkpoint.folder else None
    if not is_on_hub(checkpoint.name) and has_tokenizer(own_folder.parent):
        return Tokenizer(os.path.normpath(os.path.join(checkpoint.name, "..")), own_folder.parent)
    if isinstance(checkpoint, adapter.Adapted) and has_tokenizer(checkpoint.folder):
        return Tokenizer(checkpoint.base.name, checkpoint.folder)
    if not field:
        return None
    try:
        place = hub.find_tokenizer(field, online) or Path(files.as_path(field))
        if not has_tokenizer(place):
            raise ModelError("it has no tokenizer.json; give a hub id or a folder that has one")
    except ModelError as error:
        raise ModelError(f"tokenizer {field}: {error}") from error
    return Tokenizer(field, place)


def is_on_hub(name: str) -> bool:
    return hub.hub_id(split_prefix(name)[1]) is not None


def distinct_models(models: tuple[str, ...]) -> list[str]:
    """Expands patterns and runs. A model counted twice would inflate every correlation."""
    found: dict[str, str] = {}
    for name in models:
        prefix, source = split_prefix(name)
        if SERVER in prefix or is_on_hub(source) or files.is_remote(source):
            found.setdefault(name.rstrip("/"), name.rstrip("/"))
            continue
        for path in folder.expanded(source.rstrip("/") or source):
            found.setdefault(prefix + os.path.realpath(os.path.expanduser(path)), prefix + path)
    return list(found.values())
