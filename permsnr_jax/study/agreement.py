"""What all hosts must agree on before any work, the models' files and tokens aside."""

import dataclasses
import hashlib
from importlib import resources
from pathlib import Path
from typing import Any

from permsnr_jax import __version__
from permsnr_jax.config.fields import Config
from permsnr_jax.config.reading import by_field
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.chunks import checksum

# These change speed, or what host 0 alone does. The problems stand in for the file's path.
_OWN = ("hosts.", "mesh.", "batch.", "chunk_prompts", "report.", "plan.", "bench.", "task.file")


def determinants(
    config: Config, settings: list[Setting], dtype: str, intervenes: bool
) -> dict[str, Any]:
    found: dict[str, Any] = {"the version of permsnr_jax": _version()}
    found["--mode"] = "intervene" if intervenes else "run"
    found |= {name: value for name, value in by_field(config).items() if not name.startswith(_OWN)}
    problems = [checksum(dataclasses.asdict(setting)) for setting in settings]
    return found | {"dtype": dtype, "the problems (task.file)": problems}


def _version() -> str:
    """With a digest of the source: checkouts of two commits share a version number."""
    sources = sorted(Path(str(resources.files("permsnr_jax"))).rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{__version__}+{digest[:8]}"
