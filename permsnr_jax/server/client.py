"""One request to a server, and what its failure means."""

import contextlib
import ipaddress
import json
import os
import random
import re
import socket
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import httpx2
import pydantic

from permsnr_jax.config.fields import ServerOptions
from permsnr_jax.errors import ModelError, UnansweredError, UsageError, one_line
from permsnr_jax.io.files import MALFORMED
from permsnr_jax.server.replies import Reply

_RETRIES = 5  # with the pauses, that is about 15 seconds
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0  # seconds
_LONGEST_WORD = 15  # a shorter key, such as EMPTY, may well be a part of an answer
_PASSING = (408, 409, 429)  # with those from 500 on, the statuses that are tried again
_OF_THE_ACCOUNT = (401, 402, 404)  # no prompt causes these
_FIXES = {
    401: "set OPENAI_API_KEY to its key",
    403: "set OPENAI_API_KEY to a key that may use this model",
    404: "check the model's name, and that server.url ends as in /v1",
}
_NO_KEY_FIX = "an address from a workdir gets no key; if you trust it, give it as server.url"
_TEMPERATURE_FIX = "set sampling.temperature=1, which is left out where it is refused"
_OTHER_FIX = "change the field that it names, or shorten or remove that prompt"


class RefusedError(ModelError):
    """The server would refuse the same request again. It may take others."""


class FailedError(UnansweredError):
    """The server failed on a request each time. It may answer others."""


class _PassingError(Exception):
    def __init__(self, cause: str, pause: float | None = None) -> None:
        super().__init__(cause)
        self.pause = pause  # that the server asks for


PROMPT_ERRORS = RefusedError, FailedError


class Client:
    """Threads may share it. Its errors hold neither the key nor the address."""

    def __init__(self, server: ServerOptions) -> None:
        url = server.url or ""
        self._timeout = server.timeout
        key = os.environ.get("OPENAI_API_KEY", "").strip() if server.gets_key else ""
        if not (key.isascii() and key.isprintable()):  # the HTTP library's error would quote it
            raise UsageError("OPENAI_API_KEY holds a line break or an odd character; set it again")
        self._fixes = _FIXES | ({} if server.gets_key else dict.fromkeys((401, 403), _NO_KEY_FIX))
        address = urlsplit(url)
        secrets = filter(None, (key, url.rstrip("/"), address.netloc, address.hostname))
        self._secrets = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, secrets))})(?![^\W_])")
        self._key = re.compile(re.escape(key) if len(key) > _LONGEST_WORD else "(?!)")
        past_proxy = {f"all://{address.netloc}": None} if _is_this_machine(url) else {}
        self._client = httpx2.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key or 'none'}"},
            timeout=server.timeout,
            limits=httpx2.Limits(
                max_connections=None, max_keepalive_connections=server.concurrency
            ),
            follow_redirects=True,  # the key does not follow to another host
            mounts=past_proxy,
        )

    def complete(self, body: dict[str, Any], is_first: bool = False) -> Reply:
        """The first request is retried less, so that a wrong address is reported quickly."""
        for attempt in range(2 if is_first else _RETRIES):
            try:
                return self._attempt(body)
            except _PassingError as error:
                usual = _FIRST_PAUSE * 2**attempt * random.uniform(0.75, 1)
                time.sleep(usual if error.pause is None else error.pause)
        try:
            return self._attempt(body)
        except _PassingError as error:
            raise FailedError(
                f"the server did not answer a request ({error}); check it and server.url, and run "
                "the same command to continue"
            ) from None

    def _attempt(self, body: dict[str, Any]) -> Reply:
        try:
            response, text = self._whole_reply(body)
        except httpx2.ReadTimeout:
            raise FailedError(
                f"a reply took over {self._timeout:g} seconds; raise server.timeout, and run the "
                "same command to continue"
            ) from None
        except httpx2.RequestError as error:
            raise _PassingError(self._public(one_line(error))) from None
        if response.is_success:
            with contextlib.suppress(json.JSONDecodeError, pydantic.ValidationError):
                return Reply.model_validate(json.loads(self._key.sub("...", text)))
            raise _PassingError(f"its reply is no completion: {self._public(text)}")
        status = response.status_code
        cause = f"{status}: {self._public(_message(text) or response.reason_phrase)}"
        if status >= 500 or status in _PASSING:
            raise _PassingError(cause, _asked_pause(response.headers))
        kind = ModelError if status in _OF_THE_ACCOUNT else RefusedError
        usual_fix = _TEMPERATURE_FIX if "temperature" in cause else _OTHER_FIX
        raise kind(f"the server refuses a request ({cause}); {self._fixes.get(status, usual_fix)}")

    def _whole_reply(self, body: dict[str, Any]) -> tuple[httpx2.Response, str]:
        """The library's own timeout is for each piece of a reply."""
        deadline = time.monotonic() + self._timeout
        path = "chat/completions" if "messages" in body else "completions"
        pieces = []
        with self._client.stream("POST", path, json=body) as response:
            for piece in response.iter_bytes():
                pieces.append(piece)
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout("the reply trickles")
        return response, b"".join(pieces).decode(errors="replace")

    def has_only(self, model: str) -> bool:
        with contextlib.suppress(httpx2.RequestError, *MALFORMED):  # not every server has a list
            return [listed["id"] for listed in self._client.get("models").json()["data"]] == [model]
        return False

    def _public(self, said: object) -> str:
        # OpenAI quotes both ends of a wrong key.
        return one_line(re.sub(r"\S*\*{4}\S*", "...", self._secrets.sub("...", str(said))), 200)


def _message(text: str) -> object:
    with contextlib.suppress(*MALFORMED):
        return json.loads(text)["error"]["message"]
    return text


def _asked_pause(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            return max(0.0, min(_LONGEST_PAUSE, float(headers[name]) * unit))
    return None


def _is_this_machine(url: str) -> bool:
    with contextlib.suppress(OSError, ValueError):  # a name that only the proxy can look up
        *_, (host, *_) = socket.getaddrinfo(urlsplit(url).hostname, None)[0]
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return False
