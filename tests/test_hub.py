"""The hub's own client, against a stand-in hub on loopback."""

import hashlib
import http.server
import json
import os
import socket
import subprocess
import sys
import threading
import urllib.parse

import pytest
import tiny
from huggingface_hub import constants

import permsnr_jax as ps
from permsnr_jax.config.paper import paper_models
from permsnr_jax.models.sources import locate

FIRST, SECOND, TOKEN = "a" * 40, "b" * 40, "hf_madeUpForTests"


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(self.path.partition("?")[0])
        _, name, verb, revision, file = [
            *path.removeprefix("/api/models").split("/", 5)[1:],
            "",
            "",
            "",
            "",
        ][:5]
        commit = {"": hub.main, "main": hub.main, "v1": FIRST, FIRST: FIRST, SECOND: SECOND}.get(
            revision
        )
        if name not in ("open", "gated"):
            return self.reply(404, X_Error_Code="RepoNotFound")
        if commit is None:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if verb == "tree" and commit == hub.stale:
            return self.reply(404)
        if verb == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                for n, b in hub.files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if verb != "resolve":
            info = {
                "id": f"org/{name}",
                "sha": hub.stale or commit,
                "siblings": [{"rfilename": n} for n in hub.files],
            }
            return self.reply(200, json.dumps(info).encode())
        if name == "gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, X_Error_Code="GatedRepo")
        hub.fetched.add(file)
        return self.reply(
            200,
            hub.files[file],
            X_Repo_Commit=commit,
            ETag=hashlib.sha1(hub.files[file]).hexdigest(),
        )

    do_HEAD = do_GET


def point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(
        constants,
        "HUGGINGFACE_CO_URL_TEMPLATE",
        endpoint + "/{repo_id}/resolve/{revision}/{filename}",
    )
    monkeypatch.setenv("HF_ENDPOINT", endpoint)


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.main, server.stale, server.fetched = FIRST, None, set()
    server.files = {path.name: path.read_bytes() for path in llama.iterdir()}
    server.files["part-1.safetensors"] = server.files.pop("model.safetensors")
    server.files["model.safetensors.index.json"] = b'{"weight_map": {"any": "part-1.safetensors"}}'
    server.needed = set(server.files)
    server.files |= dict.fromkeys(
        ["consolidated.safetensors", "original/config.json", "model.bin"], b"no"
    )
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    point_at(monkeypatch, server.server_port)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home" / "hub"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def cut_network(hub, monkeypatch):
    with socket.socket() as closed:  # bound but not listening, so it refuses
        closed.bind(("127.0.0.1", 0))
        yield lambda: point_at(monkeypatch, closed.getsockname()[1])


def test_only_the_needed_files_are_fetched(hub):
    hub.main = SECOND
    assert (locate("org/open").commit, locate("org/open@v1").commit) == (SECOND, FIRST)
    assert "part-1.safetensors" not in hub.fetched
    ps.load("org/open")
    assert hub.fetched == hub.needed


def test_a_mirror_with_a_stale_listing_serves_one_whole_commit(hub):
    hub.main, hub.stale = SECOND, FIRST
    ps.load("org/open")
    checkpoint = locate("org/open")
    assert checkpoint.commit == SECOND
    assert set(os.listdir(checkpoint.folder)) == hub.needed


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/gated", "gated: accept its licence.*HF_TOKEN"),
        ("org/absent", "not found on the hub"),
        ("org/open@v9", "revision 'v9' not found"),
    ],
)
def test_each_refusal_has_its_message(hub, name, message):
    with pytest.raises(ps.ModelError, match=message):
        ps.load(name)


def test_without_a_network_only_whole_cached_models_load(hub, cut_network):
    ps.load("org/open")
    hub.main = SECOND
    locate(f"org/open@{SECOND}")  # its weights are not fetched
    cut_network()
    assert locate("org/open").commit == FIRST
    for name in ("org/gated", f"org/open@{SECOND}"):
        with pytest.raises(ps.ModelError, match="no network"):
            ps.load(name)


def test_the_hubs_environment_variables_work(hub, tmp_path):
    def run(code, **variables):
        imports = "from permsnr_jax.models.sources import locate\n"
        return subprocess.run(
            [sys.executable, "-c", imports + code],
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )

    online = run(
        "locate('org/gated').fetch()",
        HF_TOKEN=TOKEN,
    )
    assert online.returncode == 0, online.stderr
    assert "100%" in online.stderr
    offline = run("print(locate('org/gated').folder); locate('org/open')", HF_HUB_OFFLINE="1")
    assert offline.stdout.startswith(str(tmp_path / "home"))
    assert "offline mode is on" in offline.stderr


def test_a_moved_branch_is_refused_and_pinning_continues(hub, cut_network, cli, tmp_path):
    assert cli(*tiny.flags("org/open", tmp_path / "run"))[0] == 0
    assert ps.open_workdir(tmp_path / "run").summary()["revision"] == FIRST
    hub.main, more = SECOND, {"task__settings": "d2m1,d1m3", "sampling__max_new_tokens": 6}
    status, _, log = cli(*tiny.flags("org/open", tmp_path / "run", **more))
    assert status == 2
    assert f"name it org/open@{FIRST}" in log
    assert cli(*tiny.flags(f"org/open@{FIRST}", tmp_path / "run", **more))[0] == 0
    assert [row["model"] for row in ps.open_workdir(tmp_path / "run").table()] == ["org/open"] * 2
    cut_network()
    assert cli(*tiny.flags("org/open", tmp_path / "run", **more))[0] == 0


def test_plan_reports_access_and_fetches_no_weights(hub, cli, tmp_path):
    status, output, _ = cli("--mode=plan", *tiny.flags(["org/open", "org/gated"], tmp_path / "run"))
    rows = {line.split()[0]: line.split() for line in output.splitlines()}
    assert (status, rows["org/open"][1], rows["org/gated"][1]) == (1, "reachable", "gated")
    assert int(rows["org/open"][3]) > int(rows["org/open"][4]) > 0
    assert "part-1.safetensors" not in hub.fetched
    (written,) = (tmp_path / "run").iterdir()
    planned, refused = json.loads(written.read_text())
    assert (written.name, planned["tokens"]) == ("plan.json", int(rows["org/open"][3]))
    assert (planned["error"], refused["setting"], refused["error"][:5]) == (None, "d2m1", "gated")


def test_plan_without_the_hub_uses_built_in_shapes_and_says_so(cut_network, cli, tmp_path):
    cut_network()
    status, output, _ = cli(
        "--mode=plan",
        "--config=d2m4",
        f"--workdir={tmp_path}",
        "--config.task.problems=2",
        "--config.dtype=bfloat16",
        "--config.models=" + ",".join(list(paper_models())[:1]),
    )
    assert status == 0
    assert "no hub*" in output
    assert "built-in shapes" in output
