"""Stand-ins on loopback for the Hugging Face hub and for Cloud Storage."""

import datetime
import hashlib
import http.server
import itertools
import json
import re
import threading
import urllib.parse

from huggingface_hub import constants

FIRST, SECOND, TOKEN = "a" * 40, "b" * 40, "hf_madeUpForTests"
DROP = "drop the connection"


class Server(http.server.ThreadingHTTPServer):
    """`fault(method, path)` may return a status, or DROP, to answer with instead."""

    request_queue_size = 64

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}", []
        self.fault = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()

    def handle_error(self, *_):  # clients get killed
        pass


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        path, _, query = self.path.partition("?")
        path, size = urllib.parse.unquote(path), int(self.headers["Content-Length"] or 0)
        body = self.rfile.read(size)
        self.server.requests.append((self.command, path))
        if fault := self.server.fault(self.command, path):
            return fault == DROP or self.reply(fault)
        if len(body) == size:
            return self.answer(path, dict(urllib.parse.parse_qsl(query)), body)

    do_HEAD = do_POST = do_DELETE = do_GET


class _Hub(_Handler):
    def answer(self, path, query, body):
        path = path.replace("/resolve/refs/convert/parquet/", "/resolve/main/")
        hub, parts = (
            self.server,
            re.sub("^/api/models|^/api/datasets|^/datasets", "", path).split("/", 5)[2:],
        )
        name, verb, revision, file = [*parts, "", "", "", ""][:4]
        commits = {"": hub.main, "main": hub.main, "v1": FIRST, FIRST: FIRST, SECOND: SECOND}
        commits |= hub.revisions
        files, commit = hub.models.get(name), commits.get(revision)
        files = hub.models.get(f"{name}@{commit}", files)
        if files is None:
            return self.reply(404, X_Error_Code="RepoNotFound")
        if commit is None:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if verb == "tree" and commit == hub.stale:
            return self.reply(404)
        if verb == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                for n, b in files.items()
            ]
            return self.reply(200, tree)
        if verb != "resolve":
            siblings = [{"rfilename": n} for n in files]
            return self.reply(
                200, {"id": f"org/{name}", "sha": hub.stale or commit, "siblings": siblings}
            )
        if name == "gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, X_Error_Code="GatedRepo")
        if self.command == "GET":
            hub.fetched.add(file)
        etag = hashlib.sha1(files[file]).hexdigest()
        return self.reply(200, files[file], X_Repo_Commit=commit, ETag=etag)


def hub():
    """`models` has each repository's files, by its name under org/, or by name@commit."""
    server = Server(_Hub)
    server.models, server.main, server.stale, server.fetched = {}, FIRST, None, set()
    server.revisions = {}
    return server


def point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setenv("HF_ENDPOINT", endpoint)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class _Bucket(_Handler):
    """The JSON API, for an account whose rights are on objects alone."""

    def answer(self, path, query, body):
        objects = self.server.objects
        bucket, kind, name = [*path.partition("/b/")[2].split("/", 2), "", ""][:3]
        if kind != "o":
            return self.reply(403, {"error": {"message": "storage.buckets.get is denied"}})
        if bucket != "bucket":
            return self.reply(404)
        if self.command == "POST":
            boundary = b"\n--" + self.headers.get_boundary().encode()
            about, data = (part.split(b"\n\n", 1)[1] for part in body.split(boundary)[:2])
            name, now = json.loads(about)["name"], datetime.datetime.now(datetime.UTC)
            if self.is_other_generation(name, query):
                return self.reply(412)
            self.server.generations[name] = next(self.server.counter)
            objects[name] = data, f"{now:%Y-%m-%dT%H:%M:%S.%f}"[:-3] + "Z"
            self.server.written(name)
            return self.reply(200, self.described(name, *objects[name]))
        if not name:
            prefix, items, folders = query.get("prefix", ""), [], set()
            for name, stored in sorted(objects.copy().items()):
                head, slash, _ = name.removeprefix(prefix).partition("/")
                if name.startswith(prefix) and slash and query.get("delimiter"):
                    folders.add(f"{prefix}{head}/")
                elif name.startswith(prefix):
                    items.append(self.described(name, *stored))
            return self.reply(200, {"items": items, "prefixes": sorted(folders)})
        if (stored := objects.get(name)) is None:
            return self.reply(404)
        if self.command == "DELETE":
            if self.is_other_generation(name, query):
                return self.reply(412)
            del objects[name]
            return self.reply(204)
        return self.reply(200, stored[0] if "alt" in query else self.described(name, *stored))

    def described(self, name, data, updated):
        about = {"bucket": "bucket", "name": name, "size": str(len(data)), "updated": updated}
        return about | {"generation": str(self.server.generations.get(name, 1))}

    def is_other_generation(self, name, query):
        now = self.server.generations.get(name, 1) if name in self.server.objects else 0
        return int(query.get("ifGenerationMatch", now)) != now


def bucket():
    """gs://bucket. `written(name)` is called after each upload."""
    server = Server(_Bucket)
    server.objects, server.written = {}, lambda name: None
    server.generations, server.counter = {}, itertools.count(2)
    return server
