"""Host 0 commands, and every host answers. One host alone is the same, with no messages.

Every host answers a command before the next is sent, so no two hosts are at different steps.
Each host computes on its own devices at its own pace, so no device program spans hosts.
"""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from permsnr_jax.errors import UsageError, one_line
from permsnr_jax.study.protocol import COMMANDS, Command, Failure, Stop
from permsnr_jax.workdir.records import Record

log = logging.getLogger(__name__)

Obey = Callable[[Command], Record]


class Mailbox(Protocol):
    """A store that all hosts share. If a host dies, a background thread ends the process."""

    def put(self, key: str, text: str) -> None: ...

    def take(self, key: str) -> str:
        """Waits until the key is there, and returns its text."""

    def has(self, folder: str) -> bool:
        """Whether any key starts with this."""

    def close(self) -> None: ...


class Hosts:
    def __init__(self, index: int = 0, count: int = 1, mailbox: Mailbox | None = None) -> None:
        self.index = index
        self.count = count
        self.is_leader = index == 0
        self._mailbox: Any = mailbox
        self._step = 0  # each command has the next number, and so has its answer

    @contextlib.contextmanager
    def leading(self, obey: Obey) -> Iterator[dict[str, str]]:
        """For host 0. At the end, it sends the others the error, or the skipped models.

        The caller adds those models to the dict that this yields.
        """
        self._obey = obey
        skipped = dict[str, str]()
        try:
            yield skipped
        except Exception as error:
            self._stop(Stop(failure=Failure.of(error)))
            raise
        self._stop(Stop(skipped=skipped))

    def ask(self, commands: Sequence[Command]) -> list[Any]:
        """Takes a command for each host. Waits for all answers before raising, to stay in step."""
        self._step += 1
        for host, command in enumerate(commands[1:], 1):
            self._send(f"command/{self._step}/{host}", command)
        try:
            answers = [self._carry_out(self._obey, commands[0])]
        finally:
            kinds = {"Failure": Failure, commands[0].answer.__name__: commands[0].answer}
            others = [
                self._receive(f"answer/{self._step}/{n}", kinds) for n in range(1, self.count)
            ]
        for answer in others:
            if isinstance(answer, Failure):
                raise answer.error()
        return answers + others

    def agree(self, command: Command) -> None:
        """Stops at the first fact in which two hosts differ."""
        answers = self.ask([command] * self.count)
        first, *others = (json.loads(json.dumps(answer.values)) for answer in answers)
        for host, values in enumerate(others, 1):
            for name in first | values:
                if first.get(name) != values.get(name):
                    shown = [one_line(repr(facts.get(name)), 60) for facts in (first, values)]
                    raise UsageError(
                        f"hosts differ in {name}: {shown[0]} on host 0, {shown[1]} on host {host}; "
                        "give every host the same command, files and versions"
                    )

    def serve(self, obey: Obey) -> dict[str, str]:
        """On the other hosts. Ends as host 0 does: with its error, or with the skipped models."""
        command = None
        while not isinstance(command, Stop):
            self._step += 1
            try:
                command = self._receive(f"command/{self._step}/{self.index}", COMMANDS)
                answer = self._carry_out(obey, command)
            except Exception as error:
                log.debug("a command failed", exc_info=True)
                answer = Failure.of(error, f" (on host {self.index})")
            self._send(f"answer/{self._step}/{self.index}", answer)
        self._mailbox.close()
        if command.failure:
            raise command.failure.error()
        for model, why in command.skipped.items():
            log.error("skipping %s: %s", model, why)
        return command.skipped

    def peer_has_failed(self) -> bool:
        """During a command: whether carrying on is pointless."""
        return self.count > 1 and self._mailbox.has(f"failed/{self._step}/")

    def _carry_out(self, obey: Obey, command: Command) -> Record:
        try:
            return obey(command)
        except Exception:
            if self.count > 1:
                self._mailbox.put(f"failed/{self._step}/{self.index}", "yes")
            raise

    def _stop(self, stop: Stop) -> None:
        self.ask([stop] * self.count)
        if self._mailbox:
            self._mailbox.close()

    def _send(self, key: str, message: Record) -> None:
        self._mailbox.put(key, json.dumps([type(message).__name__, message.model_dump()]))

    def _receive(self, key: str, kinds: dict[str, Any]) -> Any:
        name, fields = json.loads(self._mailbox.take(key))
        return kinds[name].model_validate(fields)
