"""What a derived file was derived by and from. If that has changed, it is derived again."""

from permsnr_jax.tasks.positions import key_places
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.chunks import checksum
from permsnr_jax.workdir.records import Stamp

# Goes up whenever a mark, a control or an interval may get another value. Values whose states were
# dropped then stay as they are, unless `advisories` withholds them.
RULES = 6


def of_marks(setting: Setting) -> Stamp:
    """For summaries and effects: what can change while the prompts stay the same."""
    problems = [
        (p.own_id, p.needed, p.names_needed, p.intermediates, p.accepted_arguments)
        for p in setting.problems
    ]
    marks = checksum([RULES, setting.pattern, setting.stories, problems])
    return Stamp(rules=RULES, inputs={"marks": marks})


def of_controls(setting: Setting) -> Stamp:
    """The prompts behind the states, and what the orderings' features are made from."""
    places = key_places(setting)
    labels = [] if places is None else [places.tolist()]
    needed = [(problem.needed, problem.names_needed) for problem in setting.problems]
    inputs = {
        "prompts": checksum([setting.stories, len(setting.orderings), *labels]),
        "needed": checksum(needed),
    }
    return Stamp(rules=RULES, inputs=inputs)
