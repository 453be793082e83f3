"""A checkpoint's tokenizer. Where there is a tokenizer.json, the ids are that file's."""

import functools
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from permsnr_jax.errors import ModelError, one_line
from permsnr_jax.io import files
from permsnr_jax.models.checkpoint import CHANGED, Checkpoint, file_stamp, has_tokenizer
from permsnr_jax.models.config_keys import parsed

_STAGES = ("model", "normalizer", "pre_tokenizer", "decoder", "post_processor")


class TokenizerFiles(NamedTuple):
    """Stands for a tokenizer in any process, and is far smaller."""

    folder: Path
    config: str  # the model's, as JSON
    stamps: tuple[tuple[Path, str], ...]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "TokenizerFiles":
        stamps = tuple((path, file_stamp(path)) for path in checkpoint.description().values())
        return cls(checkpoint.tokenizer.folder, json.dumps(checkpoint.config), stamps)


@functools.lru_cache(2)  # that of the model on the devices, and that of the next
def load_tokenizer(source: TokenizerFiles) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if any(file_stamp(path) != stamp for path, stamp in source.stamps):
        raise ModelError(CHANGED)
    folder = source.folder
    options = {}
    # Without these, transformers builds an empty tokenizer instead of failing.
    if not has_tokenizer(folder):
        raise ModelError("it has no tokenizer.json; set tokenizer to a hub id or a folder")
    if not (folder / "config.json").exists():  # the model's type can decide the tokenizer's class
        options["config"] = parsed(json.loads(source.config))
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, **options
        )
        if (folder / "tokenizer.json").exists():
            if not hasattr(tokenizer, "backend_tokenizer"):  # a class that reads other files
                tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
            _restore_stages(tokenizer.backend_tokenizer, str(folder / "tokenizer.json"))
        # Multimodal checkpoints may keep the template with their processor alone.
        if not tokenizer.chat_template and (folder / "chat_template.json").exists():
            tokenizer.chat_template = files.read_json(folder / "chat_template.json")[
                "chat_template"
            ]
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ModelError(
            f"the tokenizer cannot be loaded ({one_line(error)}); download its files again"
        ) from error
    return tokenizer


def _restore_stages(built: Any, path: str) -> None:
    """transformers' classes know the special tokens, but may replace the file's stages."""
    from tokenizers import Tokenizer

    shipped = Tokenizer.from_file(path)
    for stage in _STAGES:
        # Without a post-processor of its own, tokenizer_config.json says whether BOS is added.
        if stage != "post_processor" or shipped.post_processor is not None:
            setattr(built, stage, getattr(shipped, stage))


def keep_torch_unloaded() -> None:
    """transformers spends seconds on importing torch wherever it is installed.

    It looks once and remembers the answer, so this is for a process of our own only.
    """
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from transformers.utils import is_torch_available

        is_torch_available()
    finally:
        del sys.modules["torch"]
