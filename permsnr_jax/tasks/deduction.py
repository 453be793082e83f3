"""Premise-order deduction, after Chen et al. 2024 (arXiv 2402.08939): chains of if-then rules."""

from permsnr_jax.errors import UsageError
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.orderings import shuffled
from permsnr_jax.tasks.problem import Problem

SYSTEM = (
    "You are solving rule-based reasoning problems. "
    "Give your final answer on its own line in exactly this format:\n\n"
    "Answer: X\n\n"
    "where X is the answer only, with no extra text after it."
)
# Names for lamps: no name suggests that another must follow.
NAMES = (  # noqa: SIM905
    "anchor apple arrow badge barn basket beach bell berry boat bone book bottle bread brick "
    "bridge brush button cake camel candle canyon castle chair cherry cliff clock cloud coin comet "
    "coral crown desert dragon drum eagle engine falcon feather fence field flag flute forest fork "
    "fox garden glove grape guitar hammer harbor hat hill honey horse island jacket kettle key "
    "kite ladder lake leaf lemon lion map maple marble meadow mirror moon needle nest ocean olive "
    "onion owl paper pearl pencil pepper piano pillow planet pond rabbit ribbon river rocket rope "
    "saddle salt shell ship shoe snake spoon stone sugar table tiger tower train tunnel turtle "
    "valley violin wagon wheel"
).split()


def make_problem(depth: int, distractors: int, label: str) -> Problem:
    chains = distractors + 1
    length = depth + 1
    if chains * length > len(NAMES):
        raise UsageError(
            f"task.settings asks for {chains * length} lamps, but only {len(NAMES)} names exist; "
            "lower the depth or the distractors"
        )
    names = [NAMES[index] for index in shuffled(len(NAMES), label)]
    lamps = [names[chain * length : (chain + 1) * length] for chain in range(chains)]
    endings = sorted(chain[-1] for chain in lamps)  # sorted, so that their order hints at nothing
    return Problem(
        system=SYSTEM,
        before="Question: Each lamp on a panel has a name. These rules always hold:",
        lines=tuple(
            f"If {chain[step]} is lit, then {chain[step + 1]} is lit."
            for chain in lamps
            for step in range(depth)
        ),
        after=(
            f"We know that {lamps[0][0]} is lit. By these rules, which one of these lamps must "
            f"also be lit: {', '.join(endings)}?"
        ),
        answer=lamps[0][-1],
        choices=tuple(endings),
        intermediates=tuple(lamps[0][1:-1]),
        needed=tuple(range(depth)),
        items=Items.RULES,
    )
