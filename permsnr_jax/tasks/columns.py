"""Which of a record's columns fills each role."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from permsnr_jax.config.fields import ROLES, Roles, TaskOptions
from permsnr_jax.errors import one_line
from permsnr_jax.tasks.cells import Fault, Keyless, Pairs, plain, unpacked
from permsnr_jax.tasks.items import LETTERS

KEYS = ("answer", "answer_index", "answer_number", "answer_text")  # roles that can give the key

_PROMPT_ROLES = {  # names under which data sets publish a part of the prompt
    **dict.fromkeys(("question", "query", "prompt", "messages"), "after"),
    **dict.fromkeys(("context", "passage"), "before"),
    "system_prompt": "system",
    "options": "choices",
}
_EITHER_ROLE = ("instruction", "input")  # data sets split one request between the two
_OUR_EXPORTS = (
    *("intermediates", "needed", "question", "separator"),
    *("working", "other_columns", "marked", "pinned"),
)


class Columns:
    def __init__(self, roles: Roles, task: TaskOptions, shown: Iterable[str]) -> None:
        """`shown` are the names that the template uses."""
        reorder = task.reorder
        self._named = dict(roles)
        self._moves_choices = reorder == "choices"
        self._shown = {name.lower() for name in shown}
        given = {role: column.strip().lower() for role, column in roles}
        taken = {part for column in given.values() for part in (column, *column.split("+"))}
        has_key = given.keys() & KEYS
        taken |= set() if reorder == "tools" else {"messages", "tools"}
        usual = (r for r in ROLES if r not in taken and not (has_key and r in KEYS))
        self._columns = {role: role for role in usual} | given
        self._moved = {"shots": [], "candidates": ["choices"]}.get(reorder, [reorder])
        self.is_keyless = bool(has_key) and not any(given[role] for role in has_key)
        # These files often come without keys. A column that the user has named must be there.
        is_usual = len(task.column_sets) > 1 or not has_key
        self._needs_key = not (self.is_keyless or (reorder in ("candidates", "tools") and is_usual))
        self.lists_choices = "|" in given.get("choices", "")
        self.numbered = any(map(str.isdigit, taken)) and all(
            re.fullmatch(r"[\d+]*|.*\|.*", column) for column in given.values()
        )

    def fits(self, names: Sequence[str]) -> bool:
        """Whether these are the names of a record's columns: one of them is the key's.

        Where there need be no key, it is that of the question or of what moves.
        """
        roles = KEYS if self._needs_key else ("after", *self._moved)
        keys = {self._columns.get(role, "").partition("+")[0] for role in roles} - {""}
        present = {name.strip().lower() for name in names}
        return any(key in present or key.partition(".")[0] in present for key in keys)

    @property
    def flags_needed(self) -> bool:
        """Whether the role `needed` is read from inside each item."""
        items, dot, _ = self._columns.get("needed", "").rpartition(".")
        return bool(dot) and f"{self._columns.get('lines')}.".startswith(f"{items}.")

    def of(self, role: str) -> list[str]:
        """The names of the record's columns that fill a role."""
        columns = re.split(r"[+|]", self._columns.get(role, ""))
        return [column.partition(".")[0] for column in columns]

    def worded(self, fault: Fault) -> str:
        """The fault's message, with the user's column name for each role."""

        def name(found: re.Match[str]) -> str:
            column = self._named.get(role := found[1], found[1])
            return f'"{role}"' if column == role else f'"{column}" (the {role})'

        return re.sub(rf"<({'|'.join(ROLES)})>", name, str(fault))

    def setting(self, role: str, column: str = "", replaces: str = "") -> str:
        """All of task.columns, with one change. A role that replaces another takes its column."""
        named = {r: c for r, c in self._named.items() if r != replaces}
        named[role] = self._named.get(replaces, replaces) if replaces else column
        return "task.columns=" + ",".join(f"{r}={c}" for r, c in named.items())

    def read(self, record: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The values by role, with the choices' `labels`, and the other columns with `id` first."""
        if not isinstance(record, Pairs):
            raise Fault('not a JSON object; write {"lines": [...], "after": "...", "answer": ...}')
        values: dict[str, Any] = {}
        repeated = set()
        used = set[str]()
        for spelling, value in record:
            key = spelling.strip().lower()
            if value is not None and values.setdefault(key, value) not in [value]:
                repeated.add(key)

        def value_of(column: str, role: str) -> Any:
            key, *path = [column] if column in values else column.split(".")
            if key in repeated:
                raise Fault(f'"{key}" is given twice, with different values; keep one')
            used.add(key)
            return _descend(values.get(key), path, role)

        fields = {}
        for role, column in self._columns.items():
            parts = self._parts(role, column, values)
            if len(parts) > 1:
                joined = [value_of(part, role) for part in parts]
                fields[role] = joined if any(cell is not None for cell in joined) else None
            elif role == "choices" and "|" in column:
                fields[role] = values.get("choices") or self._named[role].split("|")
                used.add("choices")
            elif column:
                fields[role] = value_of(column, role)
        if (column := self._columns.get("choices", "")).endswith(".text"):
            fields["labels"] = value_of(column.removesuffix("text") + "label", "choices")
        fields = {role: value for role, value in fields.items() if value is not None}
        others = {
            "id" if spelling.strip().lower() == "id" else spelling: plain(value)
            for spelling, value in record
            if spelling.strip().lower() not in used
        }
        self._refuse_missing(fields, record)
        if {"needed", "intermediates"} <= {key for key, _ in record}:
            return self._from_export(fields, others)
        self._refuse_unseen(fields, others)
        return fields, dict(sorted(others.items(), key=lambda item: item[0] != "id"))

    def _parts(self, role: str, column: str, values: dict[str, Any]) -> list[str]:
        """The columns to join. A table's columns A, B and so on are its options."""
        if column in values:
            return [column]
        if role == "choices" and set(parts := column.split("|")) <= values.keys():
            return parts
        if role == column == "choices" and {"a", "b"} <= values.keys():
            letters = LETTERS.lower()
            parts = list(letters[: next((i for i, c in enumerate(letters) if c not in values), 26)])
            key = str(values.get(self._columns.get("answer", ""))).strip("( ).").lower()
            return parts if self._moves_choices or self.is_keyless or key in parts else [column]
        return column.split("+") if "|" not in column else [column]

    def _refuse_missing(self, fields: dict[str, Any], record: Pairs) -> None:
        if len(keys := fields.keys() & KEYS) > 1:
            role = min(keys)
            raise Fault(f"it has several keys; choose one, as in {self.setting(role, role)}")
        named = [role for role, column in self._named.items() if column]
        needed = [*self._moved, *(role for role in named if role not in KEYS)]
        key = next((role for role in named if role in KEYS), "answer")
        for role in [*needed, key] if self._needs_key and not keys else needed:
            if role not in fields:
                names = one_line(", ".join(repr(key) for key, _ in record[:12]) or "none", 150)
                without = f". For no keys, set {self.setting(role)}" if role in KEYS else ""
                raise (Keyless if role in KEYS else Fault)(
                    f"<{role}> is missing, and the keys are {names}; add it, or name its column "
                    f"with {self.setting(role, 'NAME')}. In a table with no header, NAME is a "
                    f"number from 0{without}"
                )

    def _refuse_unseen(self, fields: dict[str, Any], others: dict[str, Any]) -> None:
        for name, value in others.items():
            role = _PROMPT_ROLES.get(name.strip().lower())
            if name.strip().lower() in _EITHER_ROLE:
                named = [self._named.get(side) for side in ("before", "after")]
                role = None if "" in named else "after" if named[0] else "before"
            is_shown = name.strip().lower() in self._shown
            if role and role not in self._named and not is_shown and value not in (None, "", []):
                raise Fault(
                    f'the model would never see "{name}"; use it with '
                    f"{self.setting(role, name.strip())}, or leave it out with "
                    f"{self.setting(role, role if role in fields else '')}"
                )

    def _from_export(
        self, fields: dict[str, Any], others: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if others.keys() & {"item", "verbatim", "of_shots", "kind"}:
            raise Fault("a run exported it with its prompts made; give that run's own task.file")
        if others.pop("lettered", False) and self._columns.get("choices") != "lines":
            raise Fault(
                "its lines are options; set task.reorder=choices and task.columns=choices=lines"
            )
        if (accepted := others.pop("accepted", None)) and "answer" in fields:
            fields["answer"] = [fields["answer"], *accepted]
        return fields, {key: value for key, value in others.items() if key not in _OUR_EXPORTS}


def _descend(value: Any, path: Sequence[str], role: str) -> Any:
    """Follows a dotted path, into each item where it meets a list."""
    if not path:
        return value
    if isinstance(value := unpacked(value, role), list):
        return [_descend(item, path, role) for item in value]
    if not isinstance(value, dict):
        return None
    found = (member for key, member in value.items() if str(key).strip().lower() == path[0])
    return _descend(next(found, None), path[1:], role)
