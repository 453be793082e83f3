"""A wanted result with its prompts tokenised, and the record of how it is made."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from permsnr_jax.backend import Generation, Placement, Request
from permsnr_jax.config.fields import Config
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.chat import TEMPLATE_DATE, Chat
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.placement import parameter_count
from permsnr_jax.study.prompts import Prompts, tokenise
from permsnr_jax.study.target import Gap, Target
from permsnr_jax.tasks import thinking
from permsnr_jax.workdir.chunks import Key
from permsnr_jax.workdir.folder import Json
from permsnr_jax.workdir.recheck import INPUT_RULES


@dataclass(frozen=True)
class Provenance:
    """Stored in run.json and summary.json."""

    model: str
    source: str  # a converted checkpoint has the size and family of the model it was made from
    revision: str | None
    step: int | None  # of training
    twin: bool
    weights: str | None  # a digest; none in results that earlier releases measured
    architecture: str
    parameters: int
    backend: str
    dtype: str
    device: str | None  # that last measured it; none in the results of earlier releases
    tokenizer: str
    prompt_style: str
    template_date: str
    opens_thinking: bool
    tokens_digest: str
    seed: int
    sampling: Json
    stop_tokens: list[int]
    input_rules: int = INPUT_RULES


@dataclass(frozen=True)
class Job:
    target: Target
    checkpoint: Checkpoint
    prompts: Prompts
    provenance: Provenance
    placement: Placement
    condition: dict[str, float | str] = field(default_factory=dict)  # of an intervention

    @property
    def label(self) -> str:
        words = (self.target.setting.name, self.provenance.model, self.condition.get("condition"))
        return " ".join(map(str, filter(None, words)))

    def noting(self, **changes: Any) -> "Job":
        return replace(self, provenance=replace(self.provenance, **changes))

    def described(self) -> Json:
        target = self.target
        return {
            "setting": target.setting.name,
            "problem_range": [target.first, target.size.problems],
            "orderings": target.size.orderings,
            "poolings": list(target.size.poolings),
            **asdict(self.provenance),
            **self.condition,
        }

    def request(self, key: Key) -> Request:
        return self.prompts.requests[self._place(key)]

    def work_for(self, gaps: Sequence[Gap]) -> tuple[list[Request], Generation | None]:
        """All of these gaps lack a response, or none does."""
        requests, generation = [], self.prompts.generation
        for gap in gaps:
            request = replace(self.request(gap.key), response=tuple(gap.response or ()))
            requests.append(request if gap.choices else replace(request, continuations=()))
        if generation is None or gaps[0].response is None:
            return requests, None
        identities = generation.identities[[self._place(gap.key) for gap in gaps]]
        return requests, replace(generation, identities=identities)

    def _place(self, key: Key) -> int:
        return key[0] * self.prompts.orderings + key[1]


def prepare(
    model: str,
    checkpoint: Checkpoint,
    chat: Chat,
    target: Target,
    config: Config,
    placement: Placement,
) -> Job:
    setting, size, arch = target.setting, target.size, checkpoint.outline
    counted = parameter_count(arch) if isinstance(arch, Architecture) else 0  # until it is loaded
    prompts = tokenise(checkpoint, chat, setting, config, size)
    example = prompts.chat.render(setting.problems[0].messages(setting.orderings[0]))
    earlier = target.folder.read("run.json") or {}
    provenance = Provenance(
        model=model,
        source=checkpoint.made_from or model,
        revision=checkpoint.commit,
        step=checkpoint.step,
        twin=checkpoint.is_twin,
        weights=earlier.get("weights"),
        architecture=arch.family,
        parameters=earlier.get("parameters", counted),
        backend=checkpoint.backend,
        dtype=placement.dtype,
        device=earlier.get("device"),
        tokenizer=checkpoint.tokenizer.name,
        prompt_style=chat.style,
        template_date=TEMPLATE_DATE,
        opens_thinking=bool(thinking.closing(example)),
        tokens_digest=prompts.digest(size.problems, size.orderings),
        seed=config.seed,
        sampling=prompts.sampling.values() | {"preset": config.sampling.preset},
        stop_tokens=list(chat.stop_tokens),
    )
    return Job(target, checkpoint, prompts, provenance, placement)
