"""The results of a model behind a server. Host 0 alone asks for them."""

import contextlib
import itertools
import logging
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from permsnr_jax.errors import ModelError, UnansweredError
from permsnr_jax.server.client import Client, RefusedError
from permsnr_jax.server.model import GENERATE_INSTEAD, Question, ServedModel, is_letter
from permsnr_jax.server.replies import Reply
from permsnr_jax.study.progress import Bar
from permsnr_jax.study.study import Study
from permsnr_jax.study.target import Target, served_size
from permsnr_jax.tasks.draws import repeated_prompts
from permsnr_jax.tasks.items import TIE, Items
from permsnr_jax.tasks.problem import Answer, Setting
from permsnr_jax.tasks.status import Withheld
from permsnr_jax.workdir.chunks import Held, PromptId, Row, withheld_row
from permsnr_jax.workdir.derive import derive
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.marking import Final
from permsnr_jax.workdir.records import SERVED, SamplingValues, Summary
from permsnr_jax.workdir.size import Size
from permsnr_jax.workdir.store import Store

log = logging.getLogger(__name__)


class Errand(NamedTuple):
    """One request that is still to be made."""

    target: Target
    prompt: PromptId
    scores_choices: bool  # otherwise it asks for a response
    is_repeat: bool

    @property
    def folder(self) -> ResultFolder:
        return self.target.folder.repeats if self.is_repeat else self.target.folder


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
        self._model = ServedModel(client, model, study.sampling, study.prompt)
        check_served(study)
        store.register_served(model)
        sizes = store.manifest.sizes
        settings = (store.setting(n).first(s.problems, s.orderings) for n, s in sizes.items())
        targets = (Target.of(store, model, setting) for setting in settings)
        self._targets = [target for target in targets if not target.is_final()]
        self._errands = [errand for target in self._targets for errand in self._missing(target)]
        for scores_choices in (True, False):
            if alike := [e for e in self._errands if e.scores_choices == scores_choices]:
                self._probe(
                    max(alike, key=lambda e: e.target.setting.problems[e.prompt[0]].characters)
                )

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
                    yield Errand(target, prompt, True, is_repeat)
                if size.new_tokens and not stored.response(size.new_tokens):
                    yield Errand(target, prompt, False, is_repeat)

    def _probe(self, errand: Errand) -> None:
        question = self._question(errand)
        with _naming(errand):
            reply = self._model.probe(question)
        self._store.register_served(self._name, reply.model or self._name)
        self._commit([(errand, self._row(errand, question, reply))])
        self._errands = [other for other in self._errands if other is not errand]

    def _ask_all(self) -> None:
        """An answer is stored before the next request leaves, so a kill loses only those in flight.

        A failed request is not replaced by another, so the run ends if the server is down.
        """
        errands = iter(self._errands)
        places = self._study.server.concurrency
        in_flight: dict[Future[Row], Errand] = {}
        failures: list[BaseException] = []
        with ThreadPoolExecutor(places) as pool, Bar(len(self._errands), (0, 1)) as bar:
            while True:
                refusals = [error for error in failures if not isinstance(error, UnansweredError)]
                free = 0 if refusals else places - len(failures) - len(in_flight)
                in_flight |= {pool.submit(self._ask, e): e for e in itertools.islice(errands, free)}
                if not in_flight:
                    break
                arrived = []
                for request in wait(in_flight, return_when=FIRST_COMPLETED).done:
                    errand = in_flight.pop(request)
                    if error := request.exception():
                        failures.append(error)
                    else:
                        arrived.append((errand, request.result()))
                        bar.advance()
                self._commit(arrived)
        if failures:
            raise (refusals or failures)[0]

    def _question(self, errand: Errand) -> Question:
        setting = errand.target.setting
        problem, ordering = errand.prompt
        asked = setting.problems[problem]
        draw = zlib.crc32(repr((self._study.seed, errand.prompt, errand.is_repeat)).encode()) >> 1
        messages = asked.messages(setting.bank(problem)[ordering])
        choices = asked.choices if errand.scores_choices else ()
        return Question(messages, choices, errand.target.size.new_tokens, draw)

    def _ask(self, errand: Errand) -> Row:
        question = self._question(errand)
        with _naming(errand):
            return self._row(errand, question, self._model.ask(question))

    def _row(self, errand: Errand, question: Question, reply: Reply) -> Row:
        row = Row(
            problem=errand.prompt[0], ordering=errand.prompt[1], prompt_tokens=reply.prompt_tokens
        )
        if reply.is_filtered:
            return withheld_row(
                errand.prompt,
                len(errand.target.setting.problems[errand.prompt[0]].choices),
                Withheld.FILTERED,
            )
        if errand.scores_choices:
            return row | Row(choice_scores=self._model.scores(question, reply))
        text, finished, tokens = self._model.response(question, reply)
        row |= Row(reasoned=True) if reply.has_reasoning else Row()
        return row | Row(choice_scores=[], text=text, finished=finished, tokens=tokens)

    def _commit(self, arrived: Sequence[tuple[Errand, Row]]) -> None:
        for folder in {errand.folder for errand, _ in arrived}:
            rows = [row for errand, row in arrived if errand.folder == folder]
            self._store.writer(folder).commit(rows, {})

    def _finish(self, target: Target) -> None:
        setting = target.setting
        size = target.size
        study = self._study
        for folder in (target.folder, target.folder.repeats):
            self._store.writer(folder).join_chunks()
        values = self._model.sampling.values() | {"max_new_tokens": size.new_tokens}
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


@contextlib.contextmanager
def _naming(errand: Errand) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        setting = errand.target.setting
        problem = errand.prompt[0]
        place = setting.problems[problem].place or f"problem {problem} of {setting.name}"
        raise ModelError(f"at {place}, {error}") from None


def _worded_choices(setting: Setting) -> list[Answer]:
    choices = dict.fromkeys(choice for problem in setting.problems for choice in problem.choices)
    is_judged = setting.items is Items.CANDIDATES
    return [c for c in choices if not (is_letter(c) or (is_judged and c == TIE))]
