"""What a reader should know about the results, and how a note is made fit to publish."""

import re
from collections.abc import Iterator, Mapping

from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.phrases import counted, listed
from permsnr_jax.tasks.positions import key_places
from permsnr_jax.tasks.status import Withheld
from permsnr_jax.workdir.effects import is_no_match

_MOST_PLACES = 5
_WITHHELD: dict[str, str] = {
    Withheld.FILTERED: "the server filtered or declined",
    Withheld.REFUSED: "the server would not take",
    Withheld.FAILED: "the same command tries again where the server failed on",
    Withheld.TEMPLATE: "its chat template cannot show",
}
# A folder's name may hold spaces, so a path runs to the last slash in its clause.
_PATH = re.compile(
    r"""(?<![^\s'"(=`])(?:random:|set:|server:)*(?:~\w*|\.\.|gs:/)?/(?:[^;]*/)?[^\s;,'")]*"""
)


def for_publishing(note: str, public_names: Mapping[str, str]) -> str:
    names = "|".join(map(re.escape, sorted(public_names, key=len, reverse=True)))
    whole_name = rf"(?<![\w/.~-])(?:{names})(?![\w/-])"
    return _PATH.sub("[a path]", re.sub(whole_name, lambda m: public_names.get(m[0], ""), note))


def remarks(collection: Collection) -> Iterator[str]:
    for entry in collection.entries:
        yield from _on_result(entry)
    for (_, copy), original in collection.copies.items():
        yield f"{copy} has the same weights as {original}, which alone counts in correlations."
    if collection.earlier:
        yield "Of each training run, only the last checkpoint counts in correlations."


def _on_result(entry: Entry) -> Iterator[str]:
    name = entry.setting.name
    # For other results, the section on the SNR says why there is no SNR.
    if (entry.has_snr or entry.is_fixed) and (remark := entry.setting.remark()):
        yield f"The setting {remark}."
    yield from _on_withheld(entry)
    if dropped := entry.summary.sampling.dropped:
        yield f"{entry.model}: the server chose {listed(dropped)} for itself."
    yield from _on_rounding(entry)
    if entry.is_retired:
        yield f"The file no longer holds the problems of {name}, which Overall leaves out."
    if not entry.final.is_current(entry.setting):
        yield "Some results are marked by earlier rules. --mode=report marks them again."
    if entry.controls and entry.controls.outdated:
        yield (
            "Some SNR controls of an earlier release are outdated, or rest on needed items that "
            "have changed, and are left out. "
            "--mode=report computes them again where the pooled states were kept."
        )
    if not entry.interventions and not all(edits.holds_stories_out for edits in entry.edits):
        yield (
            f"{entry.model} in {name}: an earlier release's intervention did not keep stories "
            "apart, and is left out; use --mode=intervene."
        )
    if entry.interventions and key_places(entry.setting) is not None:
        yield (
            f"{entry.model} in {name}: an earlier release's intervention found its directions and "
            "its SNR by the number of a rotation, which means nothing across questions."
        )
    for _, effects in entry.interventions:
        if any(is_no_match(condition, effects) for condition in effects.conditions):
            yield (
                f"{entry.model} in {name}: the matched control is not shown to hold as much "
                "variance as the ordering subspace, so the two are not compared. If an earlier "
                "release drew it, delete its folder under interventions/ and use --mode=intervene."
            )


def _on_withheld(entry: Entry) -> Iterator[str]:
    by_reason: dict[str, list[int]] = {}
    for row in entry.final.measurements:
        if "withheld" in row:
            by_reason.setdefault(row["withheld"], []).append(row["problem"])
    for reason, numbers in by_reason.items():
        places = [entry.setting.problems[n].place or f"problem {n}" for n in dict.fromkeys(numbers)]
        more = (
            f"; and {counted(len(places) - _MOST_PLACES, 'more problem')}"
            if places[_MOST_PLACES:]
            else ""
        )
        yield (
            f"{entry.model} in {entry.setting.name}: {_WITHHELD[reason]} "
            f"{counted(len(numbers), 'prompt')}, which no figure counts, at "
            f"{'; '.join(places[:_MOST_PLACES])}{more}."
        )


def _on_rounding(entry: Entry) -> Iterator[str]:
    summary = entry.summary
    if summary.dtype != "bfloat16":
        if summary.rounding:
            yield (
                f"{entry.model} ran in float32, because bfloat16 moves its pooled states by "
                f"{summary.rounding:.1%}."
            )
    elif summary.rounding is None:
        yield (
            f"{entry.model} ran {summary.setting} in bfloat16 and was not tested for rounding, "
            "which can move every figure. Compare a small study with dtype=float32."
        )
    elif summary.backend != "jax":
        yield (
            f"{entry.model} ran in bfloat16 through transformers, where the order's effect is not "
            "tested against rounding."
        )
    elif entry.has_snr and summary.rounding_share is None:
        yield (
            f"{entry.model} in {summary.setting}: the order's effect on the hidden states is not "
            "tested against rounding, because they were dropped before that test existed."
        )
