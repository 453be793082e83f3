"""The results of a model behind a server. Host 0 alone asks for them."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import cast

from permsnr_jax.errors import ModelError, UnansweredError, UsageError
from permsnr_jax.server.client import PROMPT_ERRORS, Client, RefusedError
from permsnr_jax.server.model import GENERATE_INSTEAD, Question, ServedModel, is_letter
from permsnr_jax.server.replies import Reply
from permsnr_jax.study.errands import Arrived, Errand, ask_all
from permsnr_jax.study.progress import Bar
from permsnr_jax.study.same_model import Known, difference_from, known_answers
from permsnr_jax.study.study import Study
from permsnr_jax.study.target import Target, served_size
from permsnr_jax.tasks.draws import repeated_prompts
from permsnr_jax.tasks.items import TIE, Items
from permsnr_jax.tasks.problem import Answer, Problem, Setting
from permsnr_jax.tasks.status import Withheld
from permsnr_jax.tasks.thinking import without_thinking
from permsnr_jax.workdir.chunks import Held, Row
from permsnr_jax.workdir.derive import derive
from permsnr_jax.workdir.marking import Final
from permsnr_jax.workdir.records import SERVED, SamplingValues, Summary
from permsnr_jax.workdir.size import Size
from permsnr_jax.workdir.store import Store

log = logging.getLogger(__name__)


_FEW = 8  # responses that may spend their whole limit on thinking before the run stops
_FOR_EACH_OTHER = 9  # and so many more for each response that has words


def check_served(study: Study) -> None:
    """Refuses a study that a server cannot answer."""
    if study.follow_ups:
        raise ModelError("a server gives no hidden states to edit; leave it out of models")
    if study.sampling.preset == "checkpoint":
        raise ModelError("a server does not say its own sampling values; drop sampling.preset")
    for setting in study.settings:
        size = served_size(study.sizes[setting.name], setting)
        if not (size.new_tokens or size.forced_choice):
            raise ModelError("a server gives only answers; set sampling.max_new_tokens")
        words = _worded_choices(setting) if size.forced_choice else []
        are_shared = len({problem.choices for problem in setting.problems}) == 1
        if words and not (are_shared and all(len(str(word).split()) == 1 for word in words)):
            raise ModelError(
                f"a server scores one token, so choices must be letters or one-word labels; "
                f"{GENERATE_INSTEAD}"
            )


def request_count(setting: Setting, size: Size, seed: int) -> int:
    size = served_size(size, setting)
    prompts = size.problems * size.orderings + len(repeated_prompts(setting, seed))
    return prompts * (bool(size.new_tokens) + size.forced_choice)


class ServedRun:
    """The constructor probes the model with its longest prompt. `complete` asks the rest."""

    def __init__(self, study: Study, store: Store, model: str) -> None:
        self._study = study
        self._store = store
        self._name = model
        client = Client(study.server)
        check_served(study)
        dropped = store.manifest.models[model].dropped if store.holds_work(model) else []
        self._model = ServedModel(client, model, study.sampling, study.prompt, dropped)
        store.register_served(model, dropped=dropped)
        sizes = store.manifest.sizes
        settings = (store.setting(n).first(s.problems, s.orderings) for n, s in sizes.items())
        targets = (Target.of(store, model, setting) for setting in settings)
        self._targets = [target for target in targets if not target.is_final()]
        self._errands = [errand for target in self._targets for errand in self._missing(target)]
        self._unconfirmed = self._known() if self._errands else []  # as this server's answers
        self._reported: str | None = None  # the model's name in the replies
        self._answered: Question | None = None
        self._with_words = self._thoughts_only = 0  # counts of responses
        self._note([(known.errand, known.row) for known in self._unconfirmed])
        for wants_response in (False, True):
            if alike := [e for e in self._errands if bool(e.new_tokens) == wants_response]:
                self._probe(alike)

    def complete(self) -> None:
        if not self._targets:
            log.info("reusing the results of %s whole", self._name)
        if self._errands:
            log.info("asking %s, with %d requests to go", self._name, len(self._errands))
            self._ask_all()
        for target in self._targets:
            self._finish(target)

    def _missing(self, target: Target) -> Iterable[Errand]:
        repeated = repeated_prompts(target.setting, self._study.seed)
        size = target.size
        for folder in (target.folder, target.folder.repeats):
            self._store.writer(folder).sweep()
        self._store.writer(target.folder).recover_rows()
        for is_repeat, prompts in ((False, target.prompts()), (True, repeated)):
            chunks = (target.folder.repeats if is_repeat else target.folder).chunks.held()
            for prompt in prompts:
                stored = chunks.get(prompt, Held())
                if stored.withheld and stored.withheld["withheld"] != Withheld.FAILED:
                    continue
                if size.forced_choice and not stored.choice_scores:
                    yield Errand(target.folder, target.setting, prompt, 0, is_repeat)
                if size.new_tokens and not stored.response(size.new_tokens):
                    yield Errand(target.folder, target.setting, prompt, size.new_tokens, is_repeat)

    def _known(self) -> list[Known]:
        found: list[Known] = []
        limit = self._study.sampling.max_new_tokens
        for name, model, folder in self._store.results():
            if model == self._name and folder.holds_work():
                found += known_answers(folder, self._store.setting(name), limit)
        return found

    def _probe(self, errands: list[Errand]) -> None:
        """Takes the longest prompt. If that fails, others show whether the server does."""
        by_problem = {(e.setting.name, e.prompt[0]): e for e in reversed(errands)}
        by_length = sorted(by_problem.values(), key=lambda errand: -_size(errand.problem))
        stored = [known.errand for known in self._unconfirmed[:1]]
        failures = []
        for errand in dict.fromkeys([*by_length[:2], by_length[-1], *stored]):
            question = errand.question(self._study.seed)
            try:
                reply = self._model.probe(question)
            except PROMPT_ERRORS as error:
                failures.append(type(error)(f"at {errand.place}, {error}"))
                continue
            self._reported = reply.model
            self._answered = question
            dropped = self._model.dialect.dropped
            self._store.register_served(self._name, reply.model or self._name, dropped)
            if errand not in stored:
                self._keep([(errand, self._row(errand, question, reply))])
                self._errands.remove(errand)
            return
        raise failures[0]

    def _ask_all(self) -> None:
        """A prompt is withheld once it has failed in two rounds, while others were answered."""
        firsts = [errand for errand in self._errands if not errand.is_repeat]
        spread = firsts[:: max(len(firsts) // _FEW, 1)]  # so that a few stand for all problems
        errands = list(dict.fromkeys([*spread, *self._errands]))
        with Bar(len(errands), (0, 1)) as bar:

            def keep(arrived: Arrived) -> None:
                self._keep(arrived)
                for _ in arrived:
                    bar.advance()

            failed = ask_all(errands, self._ask, keep, self._places, self._prove_alive)
            failed = ask_all(failed, self._ask, keep, self._places, self._prove_alive)
        rows = []
        for errand, error in failed.items():
            reason = Withheld.REFUSED if isinstance(error, RefusedError) else Withheld.FAILED
            rows.append((errand, errand.withheld(reason)))
        self._commit(rows)
        for errand, error in itertools.islice(failed.items(), 1):
            cause = str(error).rpartition(";")[0]
            log.warning(
                "%s: %d request(s) are withheld, the first at %s: %s",
                self._name,
                len(failed),
                errand.place,
                cause,
            )

    @property
    def _patience(self) -> int:
        """How many more responses may hold nothing but thinking."""
        return _FEW + _FOR_EACH_OTHER * self._with_words - self._thoughts_only

    def _places(self) -> int:
        most = self._study.server.concurrency
        return min(most, self._patience) if self._study.sampling.max_new_tokens else most

    def _prove_alive(self) -> None:
        assert self._answered
        try:
            self._model.ask(self._answered)
        except RefusedError as error:
            cause = str(error).rpartition(";")[0]
            raise UnansweredError(
                f"{cause} that it had answered; check the server and your account, and run the "
                "same command to continue"
            ) from None

    def _ask(self, errand: Errand) -> Row:
        question = errand.question(self._study.seed)
        reply = self._model.ask(question)
        if self._reported and reply.model and reply.model != self._reported:
            raise self._store.other_model(self._name, reply.model)
        return self._row(errand, question, reply)

    def _row(self, errand: Errand, question: Question, reply: Reply) -> Row:
        if reply.is_filtered:
            return errand.withheld(Withheld.FILTERED)
        problem, ordering = errand.prompt
        row = Row(problem=problem, ordering=ordering, prompt_tokens=reply.prompt_tokens)
        if not errand.new_tokens:
            return row | Row(choice_scores=self._model.scores(question, reply))
        return row | Row(choice_scores=[]) | cast(Row, self._model.response(question, reply))

    def _keep(self, arrived: Arrived) -> None:
        if arrived and self._unconfirmed:
            self._confirm_same_model()
        self._commit(arrived)
        self._note(arrived)

    def _commit(self, arrived: Arrived) -> None:
        for folder in {errand.folder for errand, _ in arrived}:
            rows = [row for errand, row in arrived if errand.folder == folder]
            self._store.writer(folder).commit(rows, {})

    def _note(self, arrived: Arrived) -> None:
        """Stops the run if nearly all responses spend their limit on thinking."""
        limit = self._study.sampling.max_new_tokens
        for _, row in arrived:
            if "text" not in row or "withheld" in row:
                continue
            if row["finished"] or "calls" in row or without_thinking(row["text"]).strip():
                self._with_words += 1
            elif row["tokens"] >= limit:
                self._thoughts_only += 1
        if limit and self._patience <= 0:
            raise ModelError(
                f"{self._thoughts_only} of its first {self._thoughts_only + self._with_words} "
                f"responses spent all {limit:,} tokens on thinking; raise sampling.max_new_tokens"
            )

    def _confirm_same_model(self) -> None:
        def answers(errands: list[Errand]) -> list[Row | None]:
            rows: dict[Errand, Row] = {}
            ask_all(errands, self._ask, rows.update, self._places, self._prove_alive)
            return list(map(rows.get, errands))

        if why := difference_from(self._unconfirmed, answers, self._store.manifest.run):
            raise UsageError(
                f"models: {self._name} is not the model behind the results in {self._store.path}, "
                f"because {why}; serve that one again, or use another --workdir"
            )
        self._unconfirmed = []

    def _finish(self, target: Target) -> None:
        setting = target.setting
        size = target.size
        study = self._study
        for folder in (target.folder, target.folder.repeats):
            self._store.writer(folder).join_chunks()
        values = self._model.applied() | {"max_new_tokens": size.new_tokens}
        summary = Summary(
            model=self._name,
            source=self._name,
            setting=setting.name,
            problem_range=[0, size.problems],
            problems=size.problems,
            orderings=size.orderings,
            revision=self._store.manifest.models[self._name].revision,
            backend=SERVED,
            prompt_style="template" if study.prompt.chat else "no template",
            seed=study.seed,
            sampling=SamplingValues.model_validate(values),
        )
        rows = target.final_rows(None, summary)
        self._refuse_unseen(setting, rows)
        derived = derive(target.folder, setting, Final.of(summary, rows), wants_controls=False)
        self._store.writer(target.folder).finish(*derived)

    def _refuse_unseen(self, setting: Setting, rows: Sequence[Row]) -> None:
        """Refuses a label that never got a score: it may be several tokens, and would rank last."""
        scored = [row["choice_scores"] for row in rows if row["choice_scores"]]
        for word in _worded_choices(setting) if scored else ():
            index = setting.problems[0].choices.index(word)
            if all(scores[index] is None for scores in scored):
                raise ModelError(f"the choice {word} never came as one token; {GENERATE_INSTEAD}")


def _size(problem: Problem) -> int:
    """In bytes, which follow the count of tokens across languages better than characters do."""
    return len(problem.user_text(tuple(range(len(problem.lines)))).encode()) + len(problem.system)


def _worded_choices(setting: Setting) -> list[Answer]:
    choices = dict.fromkeys(choice for problem in setting.problems for choice in problem.choices)
    is_judged = setting.items is Items.CANDIDATES
    return [c for c in choices if not (is_letter(c) or (is_judged and c == TIE))]
