"""A checkpoint in a folder of safetensors. The other sources differ from it in `sources/`."""

import contextlib
import hashlib
import importlib.util
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.io import files
from permsnr_jax.io.machine import usable_cores
from permsnr_jax.models.architecture import Architecture, Outline
from permsnr_jax.models.catalog import run_and_step
from permsnr_jax.models.config_keys import UnsupportedError
from permsnr_jax.models.families import read_architecture, read_outline
from permsnr_jax.models.lora import Lora
from permsnr_jax.models.placement import Reader
from permsnr_jax.models.quantised import quantisation
from permsnr_jax.models.tensors import ORIGINAL_OR_SERVED, is_text_weight, weights_digest
from permsnr_jax.models.weights import SafetensorsReader

log = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
NO_CONFIG = "it has no config.json; give a checkpoint in Hugging Face format"
SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
DESCRIPTION_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)
# Read only where there is no tokenizer.json.
VOCABULARY_FILES = ("vocab.json", "merges.txt", "tokenizer.model")
NOT_ON_DISK = "its weights are not on this disk"

CHANGED = "its files changed while it was in use; measure a copy that nothing writes to"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_TRAINING_STATE = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")


@dataclass(frozen=True)
class Tokenizer:
    name: str  # a hub id or a folder, as the user would write it
    folder: Path


@dataclass(frozen=True)
class Checkpoint:
    """Everything but the weights is on the local disk already."""

    name: str
    folder: Path
    weight_files: tuple[str, ...]  # none, unless the weights are safetensors
    commit: str | None
    _: KW_ONLY
    borrowed: Tokenizer | None = None  # where the tokenizer is not in `folder`
    asked_backend: str = "jax"
    reads_sets: bool = False

    is_twin: ClassVar[bool] = False

    @property
    def made_from(self) -> str | None:
        """The model whose size and family this one has, where its own name does not say."""
        return None

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_object(self.folder / "config.json")

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """As in transformers, config.json stands in for a missing generation_config.json."""
        path = self.folder / "generation_config.json"
        if path.exists():
            return read_object(path)
        return (self.config.get("text_config") or {}) | self.config

    @cached_property
    def architecture(self) -> Architecture:
        return read_architecture(self.config)

    @cached_property
    def backend(self) -> str:
        """The back end that `asked_backend` resolves to. Refuses a model that it cannot run."""
        why = "backend is transformers"
        if self.asked_backend != "transformers":
            try:
                _ = self.architecture
                return "jax"
            except UnsupportedError as error:
                why = str(error)
        if method := quantisation(self.config).get("quant_method"):
            is_asked = self.asked_backend == "transformers"
            fix = "drop backend=transformers" if is_asked else ORIGINAL_OR_SERVED
            raise ModelError(f"{why}, and only JAX reads quantised weights ({method}); {fix}")
        read_outline(self.config)
        if self.reads_sets:
            raise ModelError(f"{why}, and set attention needs JAX; drop set: from its name")
        if not self.weight_files:
            raise ModelError(f"{why}, and random twins and converted checkpoints need JAX")
        if self.asked_backend == "jax":
            raise ModelError(f"{why}; run it with backend=transformers")
        if not importlib.util.find_spec("torch"):
            raise ModelError(
                f'{why}; to run it through transformers, pip install ".[transformers]"'
            )
        return "transformers"

    @cached_property
    def outline(self) -> Outline:
        return self.architecture if self.backend == "jax" else read_outline(self.config)

    def announce(self) -> None:
        """Logs a fallback to transformers, and remote code that is ignored."""
        if self.backend != "jax" and self.asked_backend == "auto":
            log.info("%s runs through transformers, because the JAX decoder lacks it", self.name)
        if self.config.get("auto_map"):
            log.info("%s names remote code, which is not run: the built-in model is", self.name)

    @property
    def widened_from(self) -> str | None:
        """The quantised form in which its weights were published."""
        return None if self.is_twin else quantisation(self.config).get("quant_method")

    @property
    def own_folder(self) -> Path:
        return self.folder

    @property
    def tokenizer(self) -> Tokenizer:
        return self.borrowed or Tokenizer(self.name, self.folder)

    @property
    def lora(self) -> Lora | None:
        return None

    @property
    def step(self) -> int | None:
        return training_step(self.made_from or self.name, self.own_folder)

    def description(self) -> dict[str, Path]:
        """The configs and the tokenizer's files, by name."""
        paths = {name: self.folder / name for name in DESCRIPTION_FILES}
        paths |= {n: self.tokenizer.folder / n for n in (*TOKENIZER_FILES, *VOCABULARY_FILES)}
        return {name: path for name, path in paths.items() if path.exists()}

    def identifying(self) -> list[str | Path]:
        """Digests, or files to take them from."""
        names = (*self.weight_files, *DESCRIPTION_FILES, *VOCABULARY_FILES)
        return [path for name in names if (path := self.folder / name).exists()]

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the weights, the configs or the tokenizer do."""
        parts = self._parts()
        paths = [part for part in parts if isinstance(part, Path)]
        with ThreadPoolExecutor(usable_cores()) as pool:
            self._digests.update(zip(paths, list(pool.map(_file_digest, paths)), strict=True))
        digests = [part if isinstance(part, str) else self._digests[part][1] for part in parts]
        if len(digests) == 1:  # a hub's commit stays readable
            return digests[0]
        return hashlib.sha256("\n".join(digests).encode()).hexdigest()

    @property
    def built_on(self) -> "Checkpoint | None":
        """The checkpoint whose files it reads beside its own."""
        return None

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[Callable[[], None]]:
        """Raises if its files differ from its fingerprint, or change inside the block.

        It yields a function that repeats the check, for callers that read the files later.
        """
        before = self._stamps()

        def confirm() -> None:
            if self._stamps() != before:
                raise ModelError(CHANGED)

        if self._has_changed():
            raise ModelError(CHANGED)
        try:
            yield confirm
        finally:  # after an error too, since a half-written file may have caused it
            confirm()

    def _parts(self) -> list[str | Path]:
        return [*self.identifying(), *(self.description().values() if self.borrowed else ())]

    def _stamps(self) -> list[str]:
        stamps = [file_stamp(part) for part in self._parts() if isinstance(part, Path)]
        return stamps + (self.built_on._stamps() if self.built_on else [])

    @cached_property
    def _digests(self) -> dict[Path, tuple[str, str]]:
        """The stamp and digest of each file behind the fingerprint, once that has been taken."""
        return {}

    def _has_changed(self) -> bool:
        paths = {part for part in self._parts() if isinstance(part, Path)}
        if self._digests and (paths != self._digests.keys() or not all(map(Path.exists, paths))):
            return True
        for path, (stamp, digest) in self._digests.items():
            if file_stamp(path) != stamp and _file_digest(path)[1] != digest:
                return True
        return self.built_on is not None and self.built_on._has_changed()

    @cached_property
    def weights(self) -> str:
        """A digest that every copy of the weights shares. They must have been fetched."""
        return weights_digest([self.folder / name for name in self.weight_files])

    def to_download(self) -> dict[str, int]:
        """The bytes of each file that `fetch` would download."""
        return {}

    def fetch(self, *only: str) -> None:
        """Downloads the weights, or only these files of them, where they are elsewhere."""

    def open_weights(self, seed: int = 0) -> tuple[Architecture, Reader]:
        """The architecture and a reader. The stored tensors decide whether the head is tied."""
        self.fetch()
        paths = [self.folder / name for name in self.weight_files]
        reader = SafetensorsReader(paths, self.architecture, self.lora, quantisation(self.config))
        return reader.arch, reader


def has_tokenizer(folder: Path) -> bool:
    return any((folder / n).exists() for n in ("tokenizer.json", "vocab.json", "tokenizer.model"))


def training_step(name: str, folder: Path) -> int | None:
    """From the Trainer's state, or else from the name."""
    with contextlib.suppress(*files.MALFORMED):
        return int(files.read_json(folder / "trainer_state.json")["global_step"])
    return run_and_step(name)[1]


def weight_files(folder: Path, names: Sequence[str]) -> tuple[str, ...]:
    if "config.json" not in names:
        raise ModelError(NO_CONFIG)
    if SINGLE in names:  # the same precedence as transformers
        return (SINGLE,)
    if INDEX in names:
        mapping = read_object(folder / INDEX).get("weight_map")
        pairs = mapping.items() if isinstance(mapping, dict) else ()
        stored = sorted({str(file) for tensor, file in pairs if is_text_weight(tensor)})
        if not stored or any(Path(file).name != file for file in stored):
            raise ModelError(f"{INDEX} must name files in its own folder; download it again")
        return tuple(stored)
    if any(map(SHARD.fullmatch, names)):
        raise ModelError(f"it has shards but no {INDEX}; copy that too, or save the model again")
    if any(n.endswith(_PICKLES) and not n.startswith(_TRAINING_STATE) for n in names):
        raise ModelError(
            "it has only pickled weights, which are never opened; save it as safetensors first"
        )
    if any(name.endswith(".gguf") for name in names):
        raise ModelError(f"the checkpoint is quantised (GGUF); {ORIGINAL_OR_SERVED}")
    raise ModelError(f"it has neither {SINGLE} nor {INDEX}; download the weights")


def read_object(path: Path) -> dict[str, Any]:
    try:
        value = files.read_json(path)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{path.name} cannot be read ({one_line(error)}); correct it or download it again"
        ) from error
    if not isinstance(value, dict):
        raise ModelError(f"{path.name} is not a JSON object; correct it or download it again")
    return value


def file_stamp(path: Path) -> str:
    with contextlib.suppress(*files.ABSENT):
        status = path.stat()
        return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return ""


def _file_digest(path: Path) -> tuple[str, str]:
    """Its stamp, and its SHA-256. That is remembered, because weights take seconds to hash."""
    stamp = file_stamp(path)
    memo = files.cache_folder() / "digests" / hashlib.sha256(os.fsencode(stamp)).hexdigest()
    with contextlib.suppress(OSError):
        return stamp, memo.read_text()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with contextlib.suppress(OSError):
        files.write_file(files.as_path(memo), digest)
    return stamp, digest
