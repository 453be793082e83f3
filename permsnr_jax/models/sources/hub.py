"""Fetching from the Hugging Face hub. Its own client handles tokens, caches and offline mode."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils import httpx  # whichever one this version of the client uses
from huggingface_hub.utils.tqdm import are_progress_bars_disabled
from tqdm.auto import tqdm

from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.models.checkpoint import (
    DESCRIPTION_FILES,
    INDEX,
    NO_CONFIG,
    NOT_ON_DISK,
    SINGLE,
    VOCABULARY_FILES,
    Checkpoint,
    weight_files,
)

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(?:/[\w.-]+)?)(?:@(?P<revision>\S+))?")
_PATIENCE_SECONDS = 10
_PARALLEL_DOWNLOADS = 8


class HubUnreachableError(ModelError):
    """Nothing is known about the model, because the hub did not answer."""


class GatedError(ModelError):
    """The model exists, and this user may not read it."""


@dataclass(frozen=True)
class HubCheckpoint(Checkpoint):
    repo: str

    @property
    def fingerprint(self) -> str:
        return self.folder.name

    def fetch(self) -> None:
        if not all((self.folder / name).exists() for name in self.weight_files):
            with _explained(self.repo, self.commit):
                bar = _NoBar if are_progress_bars_disabled() else _Bar
                _download(self.repo, self.folder.name, self.weight_files, bar)


def hub_id(name: str) -> tuple[str, str | None] | None:
    """The repository and revision, unless the name is a path."""
    match = None if os.path.exists(name) else _HUB_ID.fullmatch(name)
    return (match["repo"], match["revision"]) if match else None


def find(name: str, online: bool) -> HubCheckpoint | None:
    if not (where := hub_id(name)):
        return None
    folder, names, answered = fetch_description(*where) if online else in_cache(*where)
    absent = unreachable("no answer") if online else ModelError(NOT_ON_DISK)
    if not answered and not {INDEX, SINGLE} & set(names):
        raise absent
    stored = weight_files(folder, names)
    if not answered and not set(stored) <= set(names):
        raise absent
    return HubCheckpoint(name, folder, stored, folder.name, where[0])


class _Bar(tqdm):
    """The hub's own bar is hidden in a log file, where a long download would look like a hang."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["mininterval"] = 0.5 if sys.stderr.isatty() else 30
        super().__init__(*args, **kwargs)


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


def fetch_description(repo: str, revision: str | None) -> tuple[Path, list[str], bool]:
    """The snapshot folder with the small files in it, all file names, and whether the hub is up."""
    with _explained(repo, revision):
        try:
            info = HfApi().model_info(repo, revision=revision, timeout=_PATIENCE_SECONDS)
        except (httpx.TransportError, errors.OfflineModeIsEnabled) as error:
            return _cached_instead(repo, revision, error)
        except errors.HfHubHTTPError as error:
            if error.response.status_code < 500 and error.response.status_code != 429:
                raise
            return _cached_instead(repo, revision, error)
        names = [file.rfilename for file in info.siblings or ()]
        if "config.json" not in names:
            raise ModelError(NO_CONFIG)
        # As in transformers, the config's commit is the one that every other file comes from.
        config = hf_hub_download(repo, "config.json", revision=revision, tqdm_class=_NoBar)
        folder = Path(config).parent
        if folder.name != info.sha:  # the branch has just moved, or a mirror's listing is stale
            names = HfApi().list_repo_files(repo, revision=folder.name)
        wanted = {*DESCRIPTION_FILES, INDEX}
        wanted.update(() if "tokenizer.json" in names else VOCABULARY_FILES)
        _download(repo, folder.name, sorted(wanted.intersection(names)), _NoBar)
        return folder, names, True


def _download(repo: str, commit: str, names: Sequence[str], bar: type[tqdm]) -> None:
    fetch = functools.partial(hf_hub_download, repo, revision=commit, tqdm_class=bar)
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(fetch, names))


def in_cache(repo: str, revision: str | None) -> tuple[Path, list[str], bool]:
    """As `fetch_description`, without asking the hub. It lists no files if none is cached."""
    try:
        folder = snapshot_download(
            repo, revision=revision, allow_patterns=[*DESCRIPTION_FILES], local_files_only=True
        )
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return Path(), [], False
    return Path(folder), [path.name for path in Path(folder).iterdir()], False


def _cached_instead(
    repo: str, revision: str | None, cause: Exception
) -> tuple[Path, list[str], bool]:
    found = in_cache(repo, revision)
    if not found[1]:
        raise unreachable(cause) from cause
    return found


def unreachable(cause: Exception | str) -> HubUnreachableError:
    if constants.is_offline_mode():
        return HubUnreachableError(
            "offline mode is on and the model is not in the cache; unset HF_HUB_OFFLINE, "
            "or point HF_HOME at a cache that holds it"
        )
    return HubUnreachableError(
        f"no network: the hub cannot be reached ({one_line(cause, 100)}) and the model is not in "
        "the cache; check the connection, or give a local folder"
    )


@contextlib.contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise GatedError(
            f"gated: accept its licence at https://huggingface.co/{repo}, then set HF_TOKEN "
            "or run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(
            f"revision {revision!r} not found; use a branch, tag or commit of {repo}"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            "not found on the hub or on disk; check the spelling, or set HF_TOKEN if it is private"
        ) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        fix = "check the name and HF_TOKEN" if status < 429 else "try again later"
        raise ModelError(f"the hub refused it (HTTP {status}); {fix}") from error
    except (httpx.TransportError, errors.LocalEntryNotFoundError) as error:
        raise unreachable(error) from error
    except OSError as error:
        raise ModelError(
            f"the download failed ({one_line(error)}); check the space under HF_HOME and try again"
        ) from error
