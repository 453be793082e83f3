"""The folder that a report goes to. It may hold the user's own files, under any name."""

import hashlib
import json
import logging
import re
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from etils import epath

from permsnr_jax.io import files
from permsnr_jax.io.ownership import content, in_the_way

log = logging.getLogger(__name__)

LEDGER = "report_files.json"

_FOLDERS = "tables", "figures"


class Destination:
    """Its ledger has the digests of what we wrote. Nothing else is replaced or deleted."""

    def __init__(self, path: epath.Path, tables: Iterable[str], figures: str, flag: str) -> None:
        """`figures` is a pattern of their names, and `flag` is what chose the folder."""
        self.path = path
        self._flag = flag
        pattern = re.compile(
            rf"tables/({'|'.join(tables)})\.(csv|md|tex)"
            rf"|figures/({figures})(_page\d+)?\.(png|pdf)"
        )
        for folder in (path, *(path / name for name in _FOLDERS)):
            if not files.is_remote(folder) and folder.exists() and not folder.is_dir():
                raise in_the_way(folder, flag)
        with files.listed_once([path]):
            listed = [f"{folder}/{n}" for folder in _FOLDERS for n in files.listing(path / folder)]
            names = ["results.csv", "report.html", *filter(pattern.fullmatch, listed)]
            self._found = self._read(names)
            self._ledger = self._stored_ledger()

    def check(self) -> None:
        """Refuses a folder in which a file of the user's has a name that the report may need."""
        self._refuse_theirs(self._found)

    def set_unlisted_aside(self) -> None:
        """Without a ledger, an earlier report cannot be told from the user's files."""
        if self._ledger or not self._found:
            return
        aside = self.path / "earlier_report"
        for name, data in self._found.items():
            if content(aside / name) not in (None, data):
                raise in_the_way(aside / name, self._flag)
            files.write_file(aside / name, data)
            files.remove(self.path / name)
        log.warning("the files of the earlier report are now in %s", aside)
        self._found = {}

    def write(self, contents: Mapping[str, str | bytes]) -> None:
        """Writes the ledger first, with each file's old and new digest.

        If the process is killed halfway, every file is then still known to be ours.
        """
        found = self._read(contents)
        self._ledger |= self._stored_ledger()  # another report may have been made during a run
        self._refuse_theirs(found)
        new = {
            name: c.encode(errors="backslashreplace") if isinstance(c, str) else c
            for name, c in contents.items()
        }
        for name, data in new.items():
            self._ledger[name] = sorted({_digest(data), _digest(found.get(name, data))})
        files.write_json(self.path / LEDGER, {"sha256": self._ledger})
        for name, data in new.items():
            if found.get(name) != data:
                files.write_file(self.path / name, data)

    def remove_all_but(self, kept: Collection[str]) -> None:
        """Removes stale tables and figures, which would look like part of this report."""
        stale = [n for n in self._ledger if re.fullmatch(r"(tables|figures)/[^/]+", n)]
        for name, data in self._read([name for name in stale if name not in kept]).items():
            if _digest(data) in self._ledger[name]:
                files.remove(self.path / name)

    def _stored_ledger(self) -> dict[str, list[str]]:
        try:
            return dict(json.loads(data)["sha256"]) if (data := content(self.path / LEDGER)) else {}
        except files.MALFORMED:
            raise in_the_way(self.path / LEDGER, self._flag) from None

    def _read(self, names: Collection[str]) -> dict[str, bytes]:
        with ThreadPoolExecutor(8) as pool:
            found = zip(names, pool.map(content, (self.path / n for n in names)), strict=True)
            return {name: data for name, data in found if data is not None}

    def _refuse_theirs(self, found: Mapping[str, bytes]) -> None:
        for name, data in found.items():
            if _digest(data) not in self._ledger.get(name, ()):
                raise in_the_way(self.path / name, self._flag)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
