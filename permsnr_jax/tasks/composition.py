"""The paper's function-composition task (2.1, B.2, B.3)."""

from permsnr_jax.errors import UsageError
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.orderings import shuffled
from permsnr_jax.tasks.problem import Problem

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


def make_problem(depth: int, distractors: int, label: str, question_first: bool = False) -> Problem:
    chains = distractors + 1
    if chains > len(VALUES):
        raise UsageError(
            f"task.settings asks for {chains} chains, but only {len(VALUES)} distinct values "
            f"exist; use at most {len(VALUES) - 1} distractors"
        )
    functions = [_symbol(_FUNCTIONS, step) for step in range(depth)]
    variables = [_symbol(_VARIABLES, position) for position in range(depth + 1)]
    values = [
        [VALUES[index] for index in shuffled(len(VALUES), f"{label}/{position}")[:chains]]
        for position in range(depth + 1)
    ]
    definitions = ", ".join(
        f"{functions[step]}({variables[step]}) = {variables[step + 1]}" for step in range(depth)
    )
    heading = f"Below is a set of rules defining {definitions}:"
    question = (
        f"Given x = {values[0][0]}, based on these rules, what is the value of {variables[-1]}?"
    )
    return Problem(
        system=SYSTEM,
        before=f"Question: {question}\n\n{heading}" if question_first else f"Question: {heading}",
        lines=tuple(
            f"{functions[step]}({values[step][chain]}) = {values[step + 1][chain]}"
            for chain in range(chains)
            for step in range(depth)
        ),
        after="" if question_first else question,
        answer=values[-1][0],
        choices=tuple(sorted(values[-1])),
        intermediates=tuple(position[0] for position in values[1:-1]),
        needed=tuple(range(depth)),
        items=Items.RULES,
        question=question if question_first else "",
    )


def _symbol(letters: str, index: int) -> str:
    lap, letter = divmod(index, len(letters))
    return letters[letter] + (str(lap + 1) if lap else "")
