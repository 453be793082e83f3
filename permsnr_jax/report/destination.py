"""The folder that a report goes to. It may hold the user's own files, under any name."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from etils import epath

from permsnr_jax.io import files
from permsnr_jax.io.ownership import content, in_the_way

LEDGER = "report_files.json"

_TABLES = (
    "overall|table1|results|trajectory|snr_(checks|shuffled|variants|by_layer)|errors|invariance"
    "|accuracy(_by_position|_by_ordering)?|correlation_(robustness|variants|by_depth)"
    "|interventions|intervention_contrasts|options|order_effects|picks|good_orders|set_attention"
    "|accuracy_by_(tau|group)|snr_(poolings|by_pair|explained)"
)
_SEED_TABLES = "|seeds|correlation_seeds"
_FIGURES_OF_A_SETTING = (
    r"trajectory|snr_by_layer(_and_step)?|projection|accuracy_by_(ordering|position)"
    r"|picks|snr_explained|set_attention|model\d+_intervention\d+"
)
# Earlier releases kept no ledger. Their files are known by name, form and company.
_EARLIER_FORMS = {
    "results.csv": rb"model,setting,accuracy,snr,[\w,]*forced_choice_accuracy,unparsed,cut_off,.*",
    "report.html": rb"<!doctype html>.*<title>Permutation SNR report</title>.*",
    ".csv": rb"(id,)?(model|run|setting),.*",
    ".md": rb"\| [^\n]*\n(\| --- )+\|\n.*\|\n",
    ".tex": rb"\\begin\{tabular\}\{l+\}\n\\hline\n.*\\hline\n\\end\{tabular\}\n",
    ".png": rb".*Matplotlib.*",
    ".pdf": rb".*Matplotlib.*",
}
_FORMS_OF = {"tables": (".csv", ".md", ".tex"), "figures": (".png", ".pdf")}


class Destination:
    """Its ledger has the digests of what we wrote. Nothing else is replaced or deleted."""

    def __init__(
        self,
        path: epath.Path,
        settings: Iterable[str],
        joins: bool = False,
        flag: str = "--workdir",
    ) -> None:
        """Refuses a folder in which a file of the user's has a name that the report may need.

        `joins` is for a report on several workdirs, and `flag` is what chose the folder.
        """
        self.path, self._flag = path, flag
        named = "|".join(map(re.escape, settings))
        figures = "figure1|correlation_by_depth|accuracy_by_tau"
        figures += rf"|({named})(_seed\d+)?_({_FIGURES_OF_A_SETTING})"
        pattern = re.compile(
            rf"tables/({_TABLES}{_SEED_TABLES if joins else ''})\.(csv|md|tex)"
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
            self._ledger = {n: [_digest(found[n])] for n in found if _is_earlier(n, found)}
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


def _is_earlier(name: str, found: Mapping[str, bytes]) -> bool:
    """A table or figure was written in all its forms, after results.csv."""
    stem, dot, suffix = name.rpartition(".")
    forms = _FORMS_OF.get(name.partition("/")[0])
    if not re.fullmatch(_EARLIER_FORMS[dot + suffix if forms else name], found[name], re.S):
        return False
    if name.startswith("tables/") and "_by_" in name:  # these have one form
        forms = forms and (dot + suffix,)
    return not forms or all(each in found for each in ("results.csv", *(stem + f for f in forms)))
