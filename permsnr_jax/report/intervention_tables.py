"""What editing the ordering subspace changed. docs/controls.md explains it."""

from permsnr_jax.report.entries import ACCURACIES, Collection
from permsnr_jax.report.render.table import Table
from permsnr_jax.tasks.positions import position_baseline
from permsnr_jax.tasks.problem import Setting


def intervention_tables(collection: Collection) -> list[Table]:
    changes = []
    contrasts = []
    described = ("subspace", "rank", "held_out_share", "scale")
    for entry in collection.entries:
        for edits, effects in entry.interventions:
            who = entry.who | {"layers": " ".join(map(str, effects.layers))}
            plain = dict.fromkeys(described) | {"subspace": "none"} | effects.baseline
            if any(name in plain for name in ACCURACIES):
                held_out = tuple(entry.setting.problems[index] for index in edits.held_out)
                held_out_setting = Setting("", held_out, entry.setting.orderings)
                plain["position_baseline"] = position_baseline(held_out_setting)
            changes.append(who | plain)
            for condition in effects.conditions:
                changes.append(
                    who | {k: getattr(condition, k) for k in described} | condition.change
                )
                if condition.ordering_minus:
                    row = {"control": condition.subspace, "scale": condition.scale}
                    contrasts.append(who | row | condition.ordering_minus)
    note = (
        "On held-out problems, with each subspace's share of their variance. The row for no "
        f"subspace is the plain run, and the others are changes from it. {collection.scope}"
    )
    claim = "An effect is particular to the ordering subspace only where its interval excludes 0."
    return [
        Table("interventions", "Interventions", changes, note),
        Table(
            "intervention_contrasts", "The ordering subspace minus each control", contrasts, claim
        ),
    ]
