"""The models of the paper."""

import functools
import json
from importlib import resources
from typing import Any


@functools.cache
def paper_models() -> dict[str, dict[str, Any]]:
    """The paper's 16, in its order: each one's `config`, and whether that is partly `inferred`."""
    return json.loads(resources.files(__package__).joinpath("paper_models.json").read_text())
