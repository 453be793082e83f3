"""Keeps a study within the free disk space: warns if it cannot fit, and removes old downloads."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from permsnr_jax.errors import ModelError
from permsnr_jax.io import files
from permsnr_jax.io.layers import MOST_IN_MEMORY
from permsnr_jax.models.architecture import Outline
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.sources import downloads

_SPARE = 1.05  # for responses, and for chunks on their way to a bucket


@dataclass(frozen=True)
class Footprint:
    """One model's bytes."""

    weights: int  # still to be downloaded
    states: Sequence[int]  # still to be written, by setting
    snapshot: Path | None = None


def state_bytes(arch: Outline, vectors: int) -> int:
    return vectors * (arch.layers + 1) * arch.width * 4


class Disk:
    def __init__(self, workdir: str, keep_pooled: bool) -> None:
        self._downloads = downloads.Downloads(workdir)
        self._keeps = keep_pooled
        self._workdir = None if files.is_remote(workdir) else Path(files.as_path(workdir))

    def shortages(self, needs: Sequence[Footprint]) -> list[str]:
        """A line for each disk that these models, in this order, would fill."""
        downloaded = self._downloads.sizes()
        cache = downloads.cache()
        lines = []
        weights = [need.weights + downloaded.get(need.snapshot or Path(), 0) for need in needs]
        states = [self._states(needs[: index + 1]) for index in range(len(needs))]
        less_states = "or use a gs:// workdir" + (" or keep_pooled=False" if self._keeps else "")
        if self._is_shared():
            both = [sum(pair) for pair in zip(weights, states, strict=True)]
            disks = [(cache, both, sum(downloaded.values()), f"{less_states}, or move HF_HOME")]
        else:
            disks = [(cache, weights, sum(downloaded.values()), "or move HF_HOME")]
            disks += [(self._workdir, states, 0, less_states)] if self._workdir else []
        for place, peaks, removable, fix in disks:
            if (peak := max(peaks, default=0) * _SPARE) > (room := _free(place) + removable):
                lines.append(
                    f"the disk will not suffice: the study needs {_gib(peak)} at {place}, and "
                    f"{_gib(room)} can be had; free some space, {fix}"
                )
        return lines

    def fetch(
        self, checkpoint: Checkpoint, active: Sequence[Footprint], later: Sequence[Footprint]
    ) -> bool:
        """`active` is this model, preceded by the one that is still on the devices, if any.

        Returns False if the weights fit only once that model is done. Nothing is removed unless
        that makes enough room.
        """
        missing = checkpoint.to_download()
        cache = downloads.cache()
        is_ahead = len(active) > 1
        size = sum(missing.values())
        needed = size + (self._states(active) if self._is_shared() else 0)
        with_margin = needed * _SPARE
        removable = dict[Path, int]()
        if _free(cache) < with_margin:
            in_use, awaited = ([need.snapshot for need in needs] for needs in (active, later))
            kept = in_use + awaited if is_ahead else in_use
            downloaded = self._downloads.sizes()
            last_resorts_last = sorted(downloaded, key=lambda snapshot: snapshot in awaited)
            removable = {
                snapshot: downloaded[snapshot]
                for snapshot in last_resorts_last
                if downloaded[snapshot] and snapshot not in kept
            }
        room = _free(cache) + sum(removable.values())
        if is_ahead and room < with_margin:
            return False
        if room < size:
            raise ModelError(
                f"its weights take {_gib(size)}, and {_gib(room)} can be had at {cache}; "
                "free some space, or move HF_HOME"
            )
        for snapshot in removable:
            if _free(cache) < (with_margin if room >= needed else size):
                self._downloads.remove(snapshot)
        self._downloads.fetch(checkpoint, missing)
        return True

    def _states(self, needs: Sequence[Footprint]) -> int:
        """The most bytes of states on the disk at once.

        States that are not kept are dropped while the next result's are written, so two count.
        """
        sizes = [size for need in needs for size in need.states]
        scratch = max((size for size in sizes if size > MOST_IN_MEMORY), default=0)
        if self._keeps:
            return sum(sizes) + scratch
        pairs = (sum(sizes[start : start + 2]) for start in range(len(sizes)))
        return max(pairs, default=0) + scratch

    def _is_shared(self) -> bool:
        if self._workdir is None:
            return False
        return _look(os.stat, self._workdir).st_dev == _look(os.stat, downloads.cache()).st_dev


def _look(ask: Callable[[Path], Any], path: Path) -> Any:
    """Calls `ask` on the path, or on the nearest folder above it that exists."""
    with files.reading(files.as_path(path)):
        return ask(next(folder for folder in (path, *path.absolute().parents) if folder.exists()))


def _free(path: Path) -> int:
    return _look(shutil.disk_usage, path).free


def _gib(size: float) -> str:
    return f"{size / (1 << 30):.3g} GiB"
