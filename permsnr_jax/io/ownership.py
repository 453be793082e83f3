"""We replace or delete only what we wrote: a folder for results may be one of the user's."""

import contextlib

from etils import epath

from permsnr_jax.errors import UsageError
from permsnr_jax.io import files


def in_the_way(path: epath.Path, flag: str = "--workdir") -> UsageError:
    return UsageError(
        f"{path} is in the way, and is not as permsnr wrote it; move it, or use another {flag}"
    )


def content(path: epath.Path) -> bytes | None:
    """None where nothing is there."""
    with contextlib.suppress(*files.ABSENT):
        return b"" if not files.is_remote(path) and path.is_dir() else files.read_bytes(path)
    return None


def refuse_unless_ours(path: epath.Path, *keys: str) -> None:
    """Refuses to overwrite a JSON file that lacks these keys, because we did not write it."""
    found = content(path)
    if found is not None and not all(f'"{key}":'.encode() in found for key in keys):
        raise in_the_way(path)
