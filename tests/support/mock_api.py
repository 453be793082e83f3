"""An OpenAI-compatible server on loopback, which answers as a test tells it to."""

import http.server
import json
import threading
import time

from tests.support.servers import DROP, Server

TRICKLE = "send a reply that never ends"
HALF = "send half of the reply"


def text_of(body):
    return body.get("prompt") or body["messages"][-1]["content"]


def says(text, finish="stop", **message):
    """A choice that suits either endpoint."""
    return {"text": text, "message": {"content": text, **message}, "finish_reason": finish}


def calls(*names, **arguments):
    listed = [{"function": {"name": name, "arguments": json.dumps(arguments)}} for name in names]
    return says(None, "tool_calls", tool_calls=listed)


def likes(scores, legacy=False):
    top = [{"token": token, "logprob": score} for token, score in scores.items()]
    logprobs = (
        {"top_logprobs": [scores]} if legacy else {"content": [top[0] | {"top_logprobs": top}]}
    )
    return says(top[0]["token"], "length") | {"logprobs": logprobs}


class _Api(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1  # a reply in two packets would wait for the first to be acknowledged

    def log_message(self, *_):
        pass

    def reply(self, status, value, is_whole=True):
        data = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(data))
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(data if is_whole else data[: len(data) // 2])
        self.close_connection = not is_whole

    def do_GET(self):
        self.reply(200, {"object": "list", "data": [{"id": self.server.model}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert self.path == ("/v1/chat/completions" if "messages" in body else "/v1/completions")
        with self.server.turn:
            self.server.requests.append(body)
        self.server.key = self.headers["Authorization"].removeprefix("Bearer ")
        choice = self.server.answer(body)
        if choice == DROP:
            self.close_connection = True
        elif choice == TRICKLE:
            self.send_response(200)
            self.end_headers()
            for _ in range(10_000):
                self.wfile.write(b" ")
                self.wfile.flush()
                time.sleep(0.02)
        elif isinstance(choice, tuple):
            self.reply(choice[0], {"error": {"message": choice[1]}})
        else:
            counted = {"prompt_tokens": self.server.count(body), "completion_tokens": 3}
            reply = {"model": self.server.model or body["model"], "usage": counted}
            self.reply(200, reply | self.server.more | {"choices": [choice]}, choice != HALF)


def api(answer):
    """`answer(body)` gives a choice, a status with its message, DROP, HALF or TRICKLE."""
    server = Server(_Api)
    server.answer, server.model, server.turn = answer, None, threading.Lock()
    server.count = lambda body: len(json.dumps([body.get("messages"), body.get("tools")])) // 4
    server.more = {}
    server.flag = f"--config.server.url={server.url}/v1"
    return server
