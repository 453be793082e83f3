"""The paper's function-composition task (2.1, B.2, B.3)."""

from permsnr_jax.errors import UsageError
from permsnr_jax.tasks.orderings import ordering_bank, shuffled
from permsnr_jax.tasks.problem import Problem, Setting

SYSTEM = (
    "You are solving rule-based reasoning problems. "
    "Give your final answer on its own line in exactly this format:\n\n"
    "Answer: X\n\n"
    "where X is the numeric value only, with no units or extra text after it."
)
VALUES = range(-100, 101)

# The paper names three functions and four variables; the rest continue its pattern.
_FUNCTIONS = "FGHIJKLMNOPQRSTUVW"
_VARIABLES = "xyzuvwabcdepqrst"


def setting_name(depth: int, distractors: int) -> str:
    return f"d{depth}m{distractors}"


def make_setting(depth: int, distractors: int, problems: int, orderings: int, seed: int) -> Setting:
    name = setting_name(depth, distractors)
    chains = distractors + 1
    if chains > len(VALUES):
        raise UsageError(
            f"task.settings asks for {chains} chains, but only {len(VALUES)} distinct values "
            f"exist; use at most {len(VALUES) - 1} distractors"
        )
    label = f"{seed}/{name}"
    bank = ordering_bank(chains * depth, orderings, label)
    made = (_problem(depth, chains, f"{label}/problem/{index}") for index in range(problems))
    return Setting(name, tuple(made), bank)


def _problem(depth: int, chains: int, label: str) -> Problem:
    functions = [_symbol(_FUNCTIONS, step) for step in range(depth)]
    variables = [_symbol(_VARIABLES, position) for position in range(depth + 1)]
    values = [
        [VALUES[index] for index in shuffled(len(VALUES), f"{label}/{position}")[:chains]]
        for position in range(depth + 1)
    ]
    definitions = ", ".join(
        f"{functions[step]}({variables[step]}) = {variables[step + 1]}" for step in range(depth)
    )
    return Problem(
        system=SYSTEM,
        before=f"Question: Below is a set of rules defining {definitions}:",
        lines=tuple(
            f"{functions[step]}({values[step][chain]}) = {values[step + 1][chain]}"
            for chain in range(chains)
            for step in range(depth)
        ),
        after=(
            f"Given x = {values[0][0]}, based on these rules, what is the value of {variables[-1]}?"
        ),
        answer=values[-1][0],
    )


def _symbol(letters: str, index: int) -> str:
    lap, letter = divmod(index, len(letters))
    return letters[letter] + (str(lap + 1) if lap else "")
