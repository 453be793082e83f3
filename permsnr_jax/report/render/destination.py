"""The folder that a report goes to. It may hold the user's own files, under any name."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from etils import epath

from permsnr_jax.io import files
from permsnr_jax.io.ownership import content, in_the_way
from permsnr_jax.report.render.table import Table

LEDGER = "report_files.json"

# Earlier releases kept no ledger. Their files are known by name, form and company.
_EARLIER_FORMS = {
    "results.csv": rb"model,setting,accuracy,snr,[\w,]*forced_choice_accuracy,unparsed,cut_off,.*",
    "report.html": rb"<!doctype html>.*<title>Permutation SNR report</title>.*",
    ".csv": rb"(id,)?(model|run|setting),.*",
    ".md": rb"\| [^\n]*\n(\| --- )+\|\n.*\|\n",
    ".tex": rb"\\begin\{tabular\}\{l+\}\n\\hline\n.*\\hline\n\\end\{tabular\}\n"
    rb"|\\begin\{table\}\n\\centering\n.*\\ifdim\\width>.*\\end\{table\}\n",
    ".png": rb".*Matplotlib.*",
    ".pdf": rb".*Matplotlib.*",
}
_FORMS_OF = {"tables": (".csv", ".md", ".tex"), "figures": (".png", ".pdf")}


class Destination:
    """Its ledger has the digests of what we wrote. Nothing else is replaced or deleted."""

    def __init__(self, path: epath.Path, tables: Iterable[Table], figures: str, flag: str) -> None:
        """Refuses a folder in which a file of the user's has a name that the report may need.

        `figures` is a pattern of their names, and `flag` is what chose the folder.
        """
        self.path, self._flag = path, flag
        is_long = {table.name: table.is_long for table in tables}
        only_csv = {f"tables/{name}.csv" for name in is_long if is_long[name]}
        pattern = re.compile(
            rf"tables/({'|'.join(is_long)})\.(csv|md|tex)"
            rf"|figures/({figures})(_page\d+)?\.(png|pdf)"
        )
        for folder in (path, *(path / name for name in _FORMS_OF)):
            if not files.is_remote(folder) and folder.exists() and not folder.is_dir():
                raise in_the_way(folder, flag)
        with files.listed_once([path]):
            listed = [f"{each}/{n}" for each in _FORMS_OF for n in files.listing(path / each)]
            found = self._read(["results.csv", "report.html", *filter(pattern.fullmatch, listed)])
            self._ledger = self._stored_ledger()
        if not self._ledger:
            earlier = (name for name in found if _is_earlier(name, found, name in only_csv))
            self._ledger = {name: [_digest(found[name])] for name in earlier}
        self._refuse_theirs(found)

    def write(self, contents: Mapping[str, str | bytes]) -> None:
        """The ledger goes first, and holds the old digest too, so a kill disowns no file."""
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
        """What an earlier report drew from other models would pass for part of this one."""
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


def _is_earlier(name: str, found: Mapping[str, bytes], has_one_form: bool) -> bool:
    """A table or figure was written in all its forms, after results.csv."""
    stem, dot, suffix = name.rpartition(".")
    forms = _FORMS_OF.get(name.partition("/")[0])
    if not re.fullmatch(_EARLIER_FORMS[dot + suffix if forms else name], found[name], re.S):
        return False
    if has_one_form:
        forms = forms and (dot + suffix,)
    return not forms or all(each in found for each in ("results.csv", *(stem + f for f in forms)))
