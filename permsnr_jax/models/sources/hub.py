"""Fetching from the Hugging Face hub. Its own client handles tokens, caches and offline mode."""

import contextlib
import os
import re
import sys
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelInfo, constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils import (
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    httpx,  # whichever one this version of the client uses
    validate_repo_id,
)
from huggingface_hub.utils.tqdm import are_progress_bars_disabled
from tqdm.auto import tqdm

from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.models.catalog import run_and_step
from permsnr_jax.models.checkpoint import (
    ADAPTER_CONFIG,
    DESCRIPTION_FILES,
    INDEX,
    NO_CONFIG,
    NOT_ON_DISK,
    SINGLE,
    VOCABULARY_FILES,
    Checkpoint,
    weight_files,
)

FIRST_WAIT_SECONDS = 1.0
PARALLEL_DOWNLOADS = 8

_RETRIES = 5
_DROPPED = (httpx.ReadTimeout, httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(?:/[\w.-]+)?)(?:@(?P<revision>\S+))?")
_PATIENCE_SECONDS = 10


class HubUnreachableError(ModelError):
    """Nothing is known about the model, because the hub did not answer."""


class GatedError(ModelError):
    """The model exists, and this user may not read it."""


@dataclass(frozen=True)
class HubCheckpoint(Checkpoint):
    repo: str

    @property
    def step(self) -> int | None:
        return run_and_step(self.name)[1]

    def identifying(self) -> list[str | Path]:
        return [self.folder.name]

    def fetch(self, *only: str) -> None:
        with _explained(self.repo, self.commit):
            bar = _NoBar if are_progress_bars_disabled() else _Bar
            _download(self.repo, self.folder.name, only or self._absent(), tqdm_class=bar)

    def to_download(self) -> dict[str, int]:
        with _explained(self.repo, self.commit):
            found = _download(self.repo, self.folder.name, self._absent(), dry_run=True)
        return {file.filename: file.file_size for file in found if file.will_download}

    def _absent(self) -> list[str]:
        return [name for name in self.weight_files if not (self.folder / name).exists()]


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


def find_tokenizer(name: str, online: bool) -> Path | None:
    if not (where := hub_id(name)):
        return None
    found = fetch_description(*where, "tokenizer_config.json") if online else in_cache(*where)
    if not found[1]:
        raise ModelError("it is not on this disk")
    return found[0]


class _Bar(tqdm):
    """The hub's own bar is hidden in a log file, where a long download would look like a hang."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["mininterval"] = 0.5 if sys.stderr.isatty() else 30
        super().__init__(*args, **kwargs)


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


def fetch_description(
    repo: str, revision: str | None, config: str = "config.json"
) -> tuple[Path, list[str], bool]:
    """The snapshot folder with the small files in it, all file names, and whether the hub is up."""
    with _explained(repo, revision):
        try:
            info = _model_info(repo, revision)
        except (httpx.TransportError, errors.OfflineModeIsEnabled) as error:
            return _cached_instead(repo, revision, error)
        except errors.HfHubHTTPError as error:
            if error.response.status_code < 500 and error.response.status_code != 429:
                raise
            return _cached_instead(repo, revision, error)
        names = [file.rfilename for file in info.siblings or ()]
        if ADAPTER_CONFIG in names and config == "config.json":
            raise ModelError(
                f"it holds an adapter; fetch it with `hf download {repo} --local-dir DIR`, and "
                "give that folder"
            )
        if config not in names:
            raise ModelError(NO_CONFIG.replace("config.json", config))
        # As in transformers, the config's commit is the one that every other file comes from.
        folder = Path(*_download(repo, revision, [config])).parent
        if folder.name != info.sha:  # the branch has just moved, or a mirror's listing is stale
            names = HfApi().list_repo_files(repo, revision=folder.name)
        wanted = {*DESCRIPTION_FILES, INDEX}
        wanted.update(() if "tokenizer.json" in names else VOCABULARY_FILES)
        _download(repo, folder.name, sorted(wanted.intersection(names)))
        return folder, names, True


def _model_info(repo: str, revision: str | None) -> ModelInfo:
    """As `HfApi.model_info`, but it retries a 429. With no network, it fails at once."""
    validate_repo_id(repo)
    place = f"{repo}/revision/{urllib.parse.quote(revision, safe='')}" if revision else repo
    response = http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{place}",
        headers=build_hf_headers(),
        timeout=_PATIENCE_SECONDS,
        base_wait_time=FIRST_WAIT_SECONDS,
        retry_on_exceptions=_DROPPED,
    )
    hf_raise_for_status(response)
    return ModelInfo(**response.json())


def _download(repo: str, revision: str | None, names: Sequence[str], **options: Any) -> list[Any]:
    options.setdefault("tqdm_class", _NoBar)

    def fetch(name: str, retries: int = 0) -> Any:
        try:
            return hf_hub_download(repo, name, revision=revision, **options)
        except errors.HfHubHTTPError as error:  # the client does not retry a 5xx for the content
            if error.response.status_code < 500 or retries == _RETRIES:
                raise
        except httpx.RemoteProtocolError:  # nor, in older versions, a dropped request for the size
            if retries == _RETRIES:
                raise
        time.sleep(FIRST_WAIT_SECONDS * 2**retries)
        return fetch(name, retries + 1)

    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        return list(pool.map(fetch, names))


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
