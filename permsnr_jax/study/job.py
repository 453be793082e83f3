"""A target with its prompts tokenised, and the record of how it is made."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from permsnr_jax.errors import ModelError
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.models.chat import TEMPLATE_DATE
from permsnr_jax.models.checkpoint import Checkpoint
from permsnr_jax.models.placement import parameter_count
from permsnr_jax.study.fetcher import Ready
from permsnr_jax.study.prompts import Prompts
from permsnr_jax.study.study import Study
from permsnr_jax.study.target import Target
from permsnr_jax.tasks.status import Withheld
from permsnr_jax.workdir import advisories
from permsnr_jax.workdir.chunks import withheld_row
from permsnr_jax.workdir.folder import RUN
from permsnr_jax.workdir.records import AUDITED, Run, SamplingValues
from permsnr_jax.workdir.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    target: Target
    checkpoint: Checkpoint
    prompts: Prompts
    run: Run

    @classmethod
    def of(cls, study: Study, ready: Ready, target: Target) -> "Job":
        """Refuses a job whose tokens or sampling differ from those of the stored chunks."""
        checkpoint = ready.checkpoint
        prompts = ready.prompts[target.setting.name]
        size = target.size
        arch = checkpoint.outline
        stored_run = target.folder.run()
        has_chunks = bool(target.folder.chunks.records())
        earlier = target.folder.summary() or (stored_run if has_chunks else None)
        counted = parameter_count(arch) if isinstance(arch, Architecture) else 0  # until loaded
        subspace, scale = target.edit or (None, None)
        is_centred = ready.centres is not None
        if not ready.assignment.needs_weights:  # so no centres were found
            is_centred = ready.assignment.centred
        run = Run(
            model=ready.model,
            setting=target.setting.name,
            problem_range=[target.first, size.problems],
            orderings=size.orderings,
            poolings=list(size.poolings),
            source=checkpoint.made_from or ready.model,
            as_set=checkpoint.reads_sets or None,
            widened_from=checkpoint.widened_from,
            revision=checkpoint.commit,
            step=checkpoint.step,
            twin=checkpoint.is_twin,
            weights=stored_run.weights if stored_run else None,
            architecture=arch.family,
            parameters=stored_run.parameters if stored_run else counted,
            backend=checkpoint.backend,
            dtype=ready.placement.dtype,
            centred=is_centred or None,
            rounding=ready.rounding.error if ready.rounding else ready.assignment.rounding,
            device=stored_run.device if stored_run else None,
            tokenizer=checkpoint.tokenizer.name,
            prompt_style=prompts.chat.style,
            template_date=TEMPLATE_DATE,
            opens_thinking=prompts.opens_thinking,
            tokens_digest=prompts.digest(),
            seed=study.seed,
            sampling=SamplingValues.model_validate(
                prompts.sampling.values() | {"preset": study.sampling.preset}
            ),
            stop_tokens=list(prompts.stop_tokens),
            input_rules=earlier.input_rules if earlier else AUDITED,  # a doubt outlasts growth
            unrendered=list(prompts.unrendered) or None,
            subspace=subspace,
            scale=scale,
        )
        job = cls(target, checkpoint, prompts, run)
        job._refuse_other_tokens(stored_run)
        return job

    def noting(self, **changes: Any) -> "Job":
        return replace(self, run=self.run.changed(**changes))

    def withhold_unrendered(self, store: Store) -> None:
        """Stores the prompts that the chat template fails on, so that they are no gaps."""
        if not (unrendered := self.prompts.unrendered):
            return
        problems = self.target.setting.problems
        number, why = next(iter(unrendered.items()))
        log.warning(
            "%s: %d problem(s) of %s are withheld, the first at %s: %s",
            *(self.run.model, len(unrendered), self.run.setting),
            *(problems[number].place or f"problem {number}", why),
        )
        for target in (self.target, self.target.repeats(self.run)):
            stored = target.folder.chunks.held()
            rows = [
                withheld_row(prompt, len(problems[prompt[0]].choices), Withheld.TEMPLATE)
                for prompt in target.prompts()
                if prompt[0] in unrendered and prompt not in stored
            ]
            if rows:
                store.writer(target.folder).commit(rows, {})

    def record_start(self, store: Store) -> None:
        writer = store.writer(self.target.folder)
        writer.write(RUN, self.run.model_dump())
        writer.write("prompt.txt", self.prompts.first_text)

    def _refuse_other_tokens(self, stored_run: Run | None) -> None:
        """The same files can give other tokens under another version of transformers."""
        folder = self.target.folder
        size = self.target.size
        now = self.run
        prompts = self.prompts
        stored = folder.chunks.held()
        has_scores = any(held.choice_scores for held in stored.values())
        for record in (folder.summary(), stored_run) if stored else (folder.summary(),):
            if record and (fault := advisories.fault(record, self.target.setting, has_scores)):
                raise ModelError(f"its result in {now.setting} is wrong: {fault}")
        lengths = {
            prompt: stored[prompt].prompt_tokens
            for prompt in self.target.prompts()
            if prompt in stored and not stored[prompt].withheld
        }
        changed = {
            "token ids": any(
                len(prompts.request(prompt).tokens) != length for prompt, length in lengths.items()
            )
        }
        if stored and stored_run:
            problems, orderings = stored_run.problem_range[1], stored_run.orderings
            if problems <= size.problems and orderings <= size.orderings:
                changed["token ids"] |= stored_run.tokens_digest != prompts.digest(
                    problems, orderings
                )
            changed["stop tokens"] = stored_run.stop_tokens != now.stop_tokens
            if stored_run.sampling.max_new_tokens and size.new_tokens:
                grown = stored_run.sampling.changed(max_new_tokens=size.new_tokens)
                changed["sampling values"] = grown != now.sampling
        if what := next(filter(changed.get, changed), None):
            fix = "restore the earlier version of transformers, or delete that folder"
            if now.input_rules != AUDITED:
                fix = "version 0.1.0 probably got them wrong, so delete that folder"
            raise ModelError(f"its {what} differ from those of the chunks in {folder.path}; {fix}")
