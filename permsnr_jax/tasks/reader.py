"""From one record of a user's file to a problem."""

import contextlib
import functools
import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from permsnr_jax.config.fields import Roles, TaskOptions
from permsnr_jax.config.limits import MAX_LABELS, MAX_LINES, MAX_PROMPT_CHARACTERS
from permsnr_jax.tasks import composition, deduction
from permsnr_jax.tasks.candidates import judged_problem
from permsnr_jax.tasks.cells import (
    Cell,
    Fault,
    Keyless,
    Skip,
    answer_of,
    items_of,
    plain,
    text_of,
    unpacked,
)
from permsnr_jax.tasks.columns import KEYS, Columns
from permsnr_jax.tasks.designs import DESIGNS
from permsnr_jax.tasks.fixed import refer_to_others
from permsnr_jax.tasks.items import LETTERS, Items
from permsnr_jax.tasks.keys import COUNTS, KeyReader, Options
from permsnr_jax.tasks.problem import Answer, Problem, paragraphs, with_letters
from permsnr_jax.tasks.scoring import normalised
from permsnr_jax.tasks.sentences import question_start, sentences
from permsnr_jax.tasks.text_answers import comparable
from permsnr_jax.tasks.tools import tool_problem
from permsnr_jax.tasks.wording import Wording

NO_KEY = "whose answer is missing"

Labels = dict[Answer, Counter[Answer]]  # the spellings of each of a file's answers

_MISSING = re.compile(r"(?i:n/a|nan|null|<na>)|NA|\\N|-?")
_MISSING_NUMBER = re.compile(r"na|none|nil|missing|tbd|-+|\?", re.I)
_UNLABELLED = re.compile(r"-1(?:\.0)?")  # as data sets on the hub mark a record without a class


class Reader:
    """It sees every record before it reads one, so that their order changes no reading."""

    def __init__(self, task: TaskOptions, roles: Roles, wording: Wording, labels: Labels) -> None:
        """All the files of a pattern share `labels`."""
        self._task = task
        self._wording = wording
        self._labels = labels
        self.columns = Columns(roles, task, wording.names)
        self._design = DESIGNS[task.design]
        self._has_options = task.reorder not in ("candidates", "tools")
        self._keys = KeyReader(self.columns)
        self._classes = functools.cache(self._spelt_classes)
        self._has_keys = self._has_numbers = self._has_words = False
        self._lead_of_labelled = 0  # records with lettered options, minus those without

    def observe(self, record: Any) -> None:
        """Raises a Fault only where the record lacks the columns."""
        try:
            fields = self.columns.read(record)[0]
        except Keyless:
            return
        self._has_keys = True
        if not self._has_options:
            return
        with contextlib.suppress(Fault, Skip):
            if (options := Options.of(fields, in_labelled_file=True)).texts:
                self._lead_of_labelled += 1 if options.texts != options.listed else -1
        with contextlib.suppress(Fault, Skip):
            options = Options.of(fields)
            role, keys, _ = self._given(fields, options)
            if options.texts and keys and role == "answer":
                self._keys.observe(options, self._present(keys, role, options)[0])
            elif keys and not options.texts:
                answer = answer_of(keys[0], role)
                self._has_numbers |= not isinstance(answer, str) and answer != -1
                self._has_words |= isinstance(answer, str) and not _MISSING.fullmatch(answer)
                self._labels.setdefault(comparable(answer), Counter())[answer] += 1

    def try_key(self, record: Any) -> None:
        """Raises a Fault unless the record has these columns, and a key that names an option."""
        self.observe(record)
        fields = self.columns.read(record)[0]
        if (
            self._has_options
            and not self.columns.is_keyless
            and (options := Options.of(fields)).texts
        ):
            role, keys, _ = self._given(fields, options)
            self._keys.index(options, role, self._present(keys, role, options)[0])

    def problem(self, record: Any) -> Problem:
        try:
            fields, others = self.columns.read(record)
        except Keyless as fault:
            raise Skip(NO_KEY) if self._has_keys else fault from None
        values = {"before": "", "after": ""} | fields
        shown = sorted(str(others[name]) for name in others if self._wording.shows(name))
        items: list[Any] = []
        if self._has_options:
            problem, items = self._of_lines(fields, values, shown)
        else:
            if self._task.reorder == "tools":
                problem = tool_problem(fields, others)
            else:
                problem, items = judged_problem(fields, self.columns, self._task.tie)
            _check_size(problem, may_lack_lines=False)
            problem = replace(problem, digest=_digest(problem.premises(), shown))
        problem = replace(problem, other_columns=json.dumps(others, default=str) if others else "")
        if self._wording.has_template:
            columns = {key: plain(value) for key, value in record}
            defaults = {role: values.pop(role) for role in ("before", "after") if not values[role]}
            lowered = {key.strip().lower(): value for key, value in columns.items()}
            values = defaults | lowered | columns | values
        unshown = self._unshown(problem, fields)
        if unshown[:1] == ["before"] and "after" in self._wording.names:
            values["after"] = paragraphs(
                *(text_of(values[r], r) for r in (unshown.pop(0), "after"))
            )
        problem = self._wording.framed(problem, {k: plain(v) for k, v in values.items()}, items)
        if unshown:
            role = unshown[0]
            raise Fault(
                f"the model would never see <{role}>; add {{{{ {role} }}}} to prompt.template, or "
                f"leave it out with {self.columns.setting(role)}"
            )
        return problem

    def _unshown(self, problem: Problem, fields: dict[str, Any]) -> list[str]:
        """The roles that hold a part of the problem, and that the template has no place for."""
        wording = self._wording
        if not wording.has_template or problem.items is Items.TOOLS:
            return []
        roles = ["before", "after"]
        if problem.items.are_lettered:
            roles.append("lines")
        elif problem.options and "after" not in wording.names:
            roles.append("choices")
        filled = [role for role in roles if str(plain(fields.get(role)) or "").strip()]
        return [r for r in filled if not any(map(wording.shows, [r, *self.columns.of(r)]))]

    def _of_lines(
        self, fields: dict[str, Any], values: dict[str, Any], shown: list[str]
    ) -> tuple[Problem, list[Any]]:
        """The problem, and its raw lines. It adds the question to `values` for the template."""
        task = self._task
        wording = self._wording
        is_labelled = self._lead_of_labelled > 0
        before, after = (text_of(fields.get(role, ""), role) for role in ("before", "after"))
        lines, items, needed = self._lines(fields)
        if task.split == "sentences" and "after" not in fields and lines:
            start = question_start(lines)
            after = " ".join(lines[start:])
            lines, items = lines[:start], items[:start]
        listed = Options.of(fields, is_labelled)
        values["after"] = fields.get("after", after)
        digest = _digest(before, after, sorted(lines), sorted(listed.texts), shown)
        # Where the examples move, options are the problem's own items, if a template shows them.
        stands_alone = task.reorder == "shots" and wording.has_template and not lines
        lettered = task.reorder == "choices" or (stands_alone and "items" in wording.names)
        role, keys, working = self._given(fields, listed)
        keys = [] if self.columns.is_keyless else self._present(keys, role, listed)
        by_letter = lettered if lettered or stands_alone else None
        options, right, choices = self._keyed(listed, role, keys, by_letter)
        answer = right[0] if right else None
        story = ""
        kind = Items.LINES
        if lettered:
            is_pinned = task.reorder == "choices" and self._is_pinned(listed)
            kind = Items.FIXED_OPTIONS if is_pinned else Items.OPTIONS
            story = hashlib.sha256(json.dumps(sorted(lines)).encode()).hexdigest() if lines else ""
            before = paragraphs(before, task.separator.join(lines), after)
            lines = [*options]
            after = ""
            needed = ()
            items = lines if is_labelled else listed.untouched
        elif options:
            values["after"] = after = "\n".join(filter(None, [after, *with_letters(options)]))
        if needed and self._design.arranges_needed:  # so that one bank suits every problem
            order = [*needed, *(index for index in range(len(lines)) if index not in needed)]
            lines, items = [lines[i] for i in order], [items[i] for i in order]
            needed = tuple(range(len(needed)))
        usual = composition.SYSTEM if isinstance(answer, int | float) else deduction.SYSTEM
        system = text_of(fields.get("system", "" if wording.has_template else usual), "system")
        problem = Problem(system, before, tuple(lines), after, answer, choices, options=options)
        _check_size(problem, may_lack_lines=task.reorder == "shots")
        if self._design.places_needed and "needed" in fields and len(needed) != 1:
            raise Skip("with no needed item, or several")
        problem = replace(
            problem,
            items=kind,
            needed=needed,
            accepted=tuple(right[1:]),
            story=story,
            working=working,
            digest=digest,
        )
        return problem, items

    def _lines(self, fields: dict[str, Any]) -> tuple[list[str], list[Any], tuple[int, ...]]:
        """The items that are not empty: as text, and untouched. Then which of them are needed."""
        value = unpacked(fields.get("lines", []), "lines")
        if self._task.split == "sentences" and isinstance(value, str):
            value = sentences(text_of(value, "lines"))
        texts = items_of(value, "lines")
        kept = [index for index, text in enumerate(texts) if text]
        items = value if isinstance(value, list) else texts
        needed = tuple(kept.index(i) for i in self._needed(fields, len(texts)) if i in kept)
        return [texts[i] for i in kept], [items[i] for i in kept], needed

    def _needed(self, fields: dict[str, Any], count: int) -> list[int]:
        given = unpacked(fields.get("needed", []), "needed")
        given = given if isinstance(given, list) else [given] if str(given).strip() else []
        words = [str(entry).strip().lower().removesuffix(".0") for entry in given]
        flags = {"true": True, "1": True, "false": False, "0": False, "none": False}
        if words and (self.columns.flags_needed or {*words} <= {"true", "false"}):
            if len(words) == count and {*words} <= flags.keys():
                return [index for index, word in enumerate(words) if flags[word]]
        elif len({*words}) == len(words) and {*words} <= {*map(str, range(count))}:
            return list(map(int, words))
        raise Fault(
            f"<needed> must hold distinct indices from 0 to {count - 1}, or true or false for "
            f"each item; correct it, or leave it out with {self.columns.setting('needed')}"
        )

    def _is_pinned(self, options: Options) -> bool:
        """Whether the options must keep the file's order, in which loglik can still score them."""
        texts = options.texts
        letters = list(LETTERS[: len(options.texts)])
        refers = refer_to_others(texts, options.labels or letters, self._task.fixed)
        # Lettered afresh, a list of (A), (C), (B) would refer to other options even unmoved.
        is_relettered = options.labels != letters == sorted(options.labels)
        if refers and (self._task.score != "loglik" or is_relettered):
            raise Skip("with an option that refers to others by their place")
        return refers or (len(set(texts)) < len(texts) and self._task.fixed != "")

    def _given(self, fields: dict[str, Any], options: Options) -> tuple[str, list[Any], str]:
        """The key's role, each value that is right, and the working that leads to it."""
        if self.columns.is_keyless:
            return "answer", [], ""
        role = next(role for role in KEYS if role in fields)
        given = fields[role]
        working = ""
        if isinstance(given, str) and re.search(r"^[ \t]*+####", given, re.M):  # as in GSM8K
            working, _, given = given.rpartition("####")
            working = re.sub(r"<<[^<>]*>>", "", text_of(working, role))
            given = re.sub(r"(?<=\d),(?=\d{3}\b)", "", given)
        if isinstance(given, str) and role == "answer" and given.strip() not in options.texts:
            if re.match(r"""\s*\[\s*["']""", given):
                given = unpacked(given, role)
            elif isinstance(given, Cell) and re.fullmatch(r"\s*\[[-\d.,\s]+\]\s*", given):
                raise Fault(
                    "<answer> may be a list of numbers or one text; put each number in quotes, "
                    f"or set {self.columns.setting('answer_text', replaces='answer')}"
                )
        return role, given if type(given) is list else [given], working

    def _present(self, keys: list[Any], role: str, options: Options) -> list[Any]:
        texts = [] if role in COUNTS else options.texts
        if found := [key for key in keys if not self._is_missing(key, role, texts)]:
            return found
        raise Skip(NO_KEY)

    def _is_missing(self, key: Any, role: str, options: Sequence[str] = ()) -> bool:
        stated = "" if plain(key) is None else text_of(key, role)
        if stated in options or (role == "answer_text" and not options):
            return not stated
        if _UNLABELLED.fullmatch(stated):
            if options or role in COUNTS:
                return not any(_UNLABELLED.fullmatch(str(comparable(text))) for text in options)
            # Among answers that are worked out, it is a number like any other.
            is_among_words = self._has_words and not self._has_numbers
            return self._task.score == "loglik" or (self._task.score == "auto" and is_among_words)
        if stated == "-" and "+" in self._labels:
            return False
        return bool(
            _MISSING.fullmatch(stated) or (self._has_numbers and _MISSING_NUMBER.fullmatch(stated))
        )

    def _keyed(
        self, options: Options, role: str, keys: list[Any], by_letter: bool | None
    ) -> tuple[tuple[str, ...], list[Answer], tuple[Answer, ...]]:
        """The options' texts where they go by letter, then the right answers and the choices.

        Where `by_letter` is None, they go by letter unless the key names one by its text.
        """
        texts = options.texts
        if not keys and (
            self._task.score == "contains" or (self._task.score, texts) == ("loglik", [])
        ):
            raise Fault(
                f"task.score={self._task.score} needs the keys, and the file is read without any; "
                "name their column, or set task.score=auto"
            )
        if not texts:
            if role in COUNTS:
                raise Fault(f"<{role}> counts the options, and <choices> has none; add them")
            return (), *self._without_options(role, keys)
        if len(set(texts)) < len(texts) and not (by_letter and self._task.score == "loglik"):
            raise Skip("with two equal options")
        found = [self._keys.index(options, role, key) for key in keys]
        if len({index for index, _ in found}) > 1:
            raise Skip("with several right options")
        is_by_text = found[0][1] if found else self.columns.lists_choices
        # Marking could not tell apart options that differ only in case or in marks.
        look_alike = len(set(map(comparable, texts))) < len(texts)
        if by_letter is None:
            by_letter = look_alike or not (is_by_text or options.are_letters)
        if by_letter:
            if len(texts) > len(LETTERS):
                raise Fault(f"<choices> has {len(texts)} options; letters allow {len(LETTERS)}")
            return (
                tuple(texts),
                [LETTERS[index] for index, _ in found[:1]],
                tuple(LETTERS[: len(texts)]),
            )
        choices = _of_one_kind([answer_of(option, "choices") for option in options.listed])
        if len(set(choices)) < len(choices):
            raise Skip("with two equal options")
        return (), [choices[index] for index, _ in found[:1]], tuple(choices)

    def _spelt_classes(self, role: str) -> dict[Answer, Answer]:
        """Each of the file's answers in its commonest spelling."""
        spelt = {
            form: max(sorted(spellings, key=str), key=spellings.__getitem__)
            for form, spellings in self._labels.items()
        }
        return {form: label for form, label in spelt.items() if not self._is_missing(label, role)}

    def _without_options(
        self, role: str, keys: list[Any]
    ) -> tuple[list[Answer], tuple[Answer, ...]]:
        """The right answers, and the choices."""
        if self._task.score == "contains":  # an answer with no word would occur in any response
            texts: list[Answer] = [text for key in keys if normalised(text := text_of(key, role))]
            if not texts:
                raise Skip(NO_KEY)
            return texts, ()
        answers = [answer_of(key, role) for key in keys]
        if self._task.score != "loglik":
            return _of_one_kind(answers), ()
        labels = {comparable(answers[0]): answers[0]}
        labels |= self._classes(role)
        if not 2 <= len(labels) <= MAX_LABELS:
            raise Fault(
                f"task.score=loglik chooses among the file's answers, which are {len(labels)} and "
                f"not 2 to {MAX_LABELS}; list the choices, as in "
                f"{self.columns.setting('choices', 'yes|no')}"
            )
        spelt = dict(zip(labels, _of_one_kind(list(labels.values())), strict=True))
        right = [spelt[form] for form in map(comparable, answers) if form in spelt]
        return right, tuple(sorted(spelt.values()))


def _check_size(problem: Problem, may_lack_lines: bool) -> None:
    if (length := problem.characters) > MAX_PROMPT_CHARACTERS:
        raise Fault(f"the prompt has {length} characters; the limit is {MAX_PROMPT_CHARACTERS}")
    if len(problem.lines) < 2 and not may_lack_lines:
        raise Skip("with nothing to reorder")
    if len(problem.lines) > MAX_LINES:
        raise Fault(f"<lines> has {len(problem.lines)} entries; give from 2 to {MAX_LINES}")


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]


def _of_one_kind(answers: list[Answer]) -> list[Answer]:
    """Numbers among text, as in 1, 2 and "none", become text."""
    return list(map(str, answers)) if any(isinstance(a, str) for a in answers) else answers
