"""One request to a server, and what its failure means."""

import contextlib
import ipaddress
import json
import os
import re
import socket
from typing import Any
from urllib.parse import urlsplit

import pydantic

from permsnr_jax.config.fields import ServerOptions
from permsnr_jax.errors import ModelError, UnansweredError, UsageError, one_line
from permsnr_jax.server.replies import Reply

_RETRIES = 5  # with the client's own pauses, that is about 15 seconds
_LONGEST_WORD = 15  # a shorter key, such as EMPTY, may well be a part of an answer
_PASSING = (408, 409, 429)  # with those from 500 on, the statuses that the client tries again
_FIXES = {
    401: "set OPENAI_API_KEY to its key",
    403: "set OPENAI_API_KEY to a key that may use this model",
    404: "check the model's name, and that server.url ends as in /v1",
}
_NO_KEY_FIX = "an address from a workdir gets no key; if you trust it, give it as server.url"
_OTHER_FIX = "change the field that it names, or shorten or remove that prompt"


class RefusedError(ModelError):
    """The server would refuse the same request again."""


class Client:
    """Threads may share it. Its errors hold neither the key nor the address."""

    def __init__(self, server: ServerOptions) -> None:
        import openai  # it takes a second, and most runs have no server

        url = server.url or ""
        key = os.environ.get("OPENAI_API_KEY", "").strip() if server.gets_key else ""
        if not (key.isascii() and key.isprintable()):  # the HTTP library's error would quote it
            raise UsageError("OPENAI_API_KEY holds a line break or an odd character; set it again")
        self._fixes = _FIXES | ({} if server.gets_key else dict.fromkeys((401, 403), _NO_KEY_FIX))
        address = urlsplit(url)
        secrets = filter(None, (key, url.rstrip("/"), address.netloc, address.hostname))
        self._secrets = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, secrets))})(?![^\W_])")
        self._key = re.compile(re.escape(key) if len(key) > _LONGEST_WORD else "(?!)")
        past_proxy = {f"all://{address.netloc}": None} if _is_this_machine(url) else {}
        self._client = openai.OpenAI(
            base_url=url,
            api_key=key or "none",
            max_retries=_RETRIES,
            http_client=openai.DefaultHttpxClient(mounts=past_proxy),
        )

    def complete(self, body: dict[str, Any], is_first: bool = False) -> Reply:
        """The first request is retried less, so that a wrong address is reported quickly."""
        import openai

        client = self._client.with_options(max_retries=2) if is_first else self._client
        path = "/chat/completions" if "messages" in body else "/completions"
        try:
            for _ in range(1 + _RETRIES):  # a gateway may send its error as a success
                text = client.post(path, body=body, cast_to=bytes).decode(errors="replace")
                with contextlib.suppress(json.JSONDecodeError, pydantic.ValidationError):
                    return Reply.model_validate(json.loads(self._key.sub("...", text)))
            cause = f"its reply is no finished completion: {self._public(text)}"
        except openai.APIStatusError as error:
            status = error.status_code
            said = error.body.get("message") if isinstance(error.body, dict) else None
            cause = f"{status}: {self._public(said or error.body or error.message)}"
            if status < 500 and status not in _PASSING:
                fix = self._fixes.get(status, _OTHER_FIX)
                raise RefusedError(f"the server refuses a request ({cause}); {fix}") from None
        except openai.APIConnectionError as error:
            cause = self._public(error.__cause__ or error)
        raise UnansweredError(
            f"the server did not answer a request ({cause}); check it and server.url, and run the "
            "same command to continue"
        )

    def has_only(self, model: str) -> bool:
        import openai

        try:
            return [listed.id for listed in self._client.models.list()] == [model]
        except (openai.OpenAIError, AttributeError, TypeError):  # not every server has a list
            return False

    def _public(self, said: object) -> str:
        # OpenAI quotes both ends of a wrong key.
        return one_line(re.sub(r"\S*\*{4}\S*", "...", self._secrets.sub("...", str(said))), 200)


def _is_this_machine(url: str) -> bool:
    with contextlib.suppress(OSError, ValueError):  # a name that only the proxy can look up
        *_, (host, *_) = socket.getaddrinfo(urlsplit(url).hostname, None)[0]
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return False
