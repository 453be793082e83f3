"""A result that is wanted, and what its folder lacks of it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.tasks.draws import repeated_prompts
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.status import Withheld
from permsnr_jax.workdir.chunks import Chunk, Held, PromptId, Row, prompt_id
from permsnr_jax.workdir.effects import Edit
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.reading import Workdir
from permsnr_jax.workdir.records import SERVED, Run, Summary
from permsnr_jax.workdir.size import Size


@dataclass(frozen=True)
class Gap:
    """What one prompt lacks."""

    prompt: PromptId
    poolings: tuple[str, ...]
    choices: bool
    response: list[int] | None  # the tokens to continue from; None if no response is missing
    limit: int  # of the response's tokens
    is_repeat: bool


def served_size(size: Size, setting: Setting) -> Size:
    """A server gives no states, and scores only choices that stand alone."""
    return replace(size, poolings=(), forced_choice=setting.score == "loglik")


@dataclass(frozen=True)
class Target:
    folder: ResultFolder
    setting: Setting
    size: Size
    first: int = 0  # the problems before this one are left out
    edit: Edit | None = None
    repeated: tuple[PromptId, ...] | None = None  # only these are wanted, a second time

    @classmethod
    def of(cls, workdir: Workdir, model: str, setting: Setting) -> "Target":
        size = workdir.manifest.sizes[setting.name]
        if workdir.manifest.models[model].backend == SERVED:
            size = served_size(size, setting)
        return cls(workdir.result(setting.name, model), setting, size)

    @property
    def label(self) -> str:
        return self.setting.name + (" {} x{:g}".format(*self.edit) if self.edit else "")

    @property
    def problems(self) -> range:
        return range(self.first, self.size.problems)

    def prompts(self) -> Iterator[PromptId]:
        if self.repeated is not None:
            return iter(self.repeated)
        return itertools.product(self.problems, range(self.size.orderings))

    def repeats(self, run: Run | None) -> "Target":
        """The sample that shows the noise of a server, or of rounding to bfloat16."""
        size = self.size
        prompts = []
        if run and run.backend == SERVED:
            prompts = repeated_prompts(self.setting, run.seed)
        elif run and (run.backend, run.dtype) == ("jax", "bfloat16") and not self.edit:
            prompts = repeated_prompts(self.setting, run.seed)
            size = replace(size, poolings=size.poolings[:1])
            if (
                run.sampling.is_random
            ):  # chance is judged without it; a token keeps it in the stream
                size = replace(size, new_tokens=min(size.new_tokens, 1))
        return Target(self.folder.repeats, self.setting, size, repeated=tuple(sorted(prompts)))

    def is_final(self, chunks: Sequence[Chunk] | None = None) -> bool:
        """Pass `chunks` to avoid reading their records again."""
        final = self.folder.final()
        if final is None or final.summary.size != self.size:
            return False
        for row in final.measurements:
            if Withheld.FAILED in (row.get("withheld"), row.get("repeat", {}).get("withheld")):
                return False
        if not self.folder.has_states(final.summary):
            return True
        stored = self.folder.chunks.held(chunks)
        wanted = set(self.size.poolings)
        return all(
            prompt in stored and (stored[prompt].withheld or stored[prompt].poolings >= wanted)
            for prompt in self.prompts()
        )

    def same_prompts(self) -> Summary | None:
        """An earlier summary of these very prompts: its SNRs still hold."""
        stored = self.folder.summary()
        extent = ([self.first, self.size.problems], self.size.orderings)
        return stored if stored and (stored.problem_range, stored.orderings) == extent else None

    def token_limit(self, checkpoint: Checkpoint | None, prompt_tokens: int) -> int:
        """0 where nothing is sampled: a random twin would only babble to the limit."""
        if checkpoint is None:  # a server does not report its context length
            return self.size.new_tokens
        room = max(checkpoint.outline.context - prompt_tokens, 1)
        return 0 if checkpoint.is_twin else min(self.size.new_tokens, room)

    def final_rows(self, checkpoint: Checkpoint | None, run: Run) -> list[Row]:
        """One for each prompt, with its repeat, once neither has gaps."""
        rows = {prompt_id(row): row for row in self._rows(checkpoint)}
        repeats = self.repeats(run)
        has_text = run.backend == SERVED or not run.sampling.is_random
        kept = {"choice_scores", "withheld"}
        kept |= {"text", "finished", "reasoned", "calls"} if has_text else set()
        for again in repeats._rows(checkpoint):
            rows[prompt_id(again)]["repeat"] = {n: v for n, v in again.items() if n in kept}
        return list(rows.values())

    def _rows(self, checkpoint: Checkpoint | None) -> list[Row]:
        chunks = self.folder.chunks.held()
        rows = []
        for problem, ordering in self.prompts():
            stored = chunks[problem, ordering]
            limit = self.token_limit(checkpoint, stored.prompt_tokens)
            row = stored.response(limit) or Row()
            scores = stored.choice_scores
            if stored.withheld and (
                (limit and not row) or (self.size.forced_choice and not scores)
            ):
                row = stored.withheld if limit else Row(withheld=stored.withheld["withheld"])
                scores = stored.withheld["choice_scores"]
            row = row | Row(problem=problem, ordering=ordering, prompt_tokens=stored.prompt_tokens)
            row["choice_scores"] = scores if self.size.forced_choice else []
            rows.append(row)
        return rows

    def gaps(self, checkpoint: Checkpoint) -> list[Gap]:
        chunks = self.folder.chunks.held()
        earlier = self.same_prompts()
        wanted = self.size.poolings
        if earlier and not self.folder.has_states(earlier):  # dropped on purpose
            wanted = tuple(pooling for pooling in wanted if pooling not in earlier.poolings)
        gaps = []
        for prompt in self.prompts():
            stored = chunks.get(prompt, Held())
            if stored.withheld:
                continue
            limit = self.token_limit(checkpoint, stored.prompt_tokens)
            gap = Gap(
                prompt,
                tuple(pooling for pooling in wanted if pooling not in stored.poolings),
                self.size.forced_choice and not stored.choice_scores,
                stored.head_start(limit) if limit and not stored.response(limit) else None,
                limit,
                self.repeated is not None,
            )
            if gap.poolings or gap.choices or gap.response is not None or prompt not in chunks:
                gaps.append(gap)
        return gaps
