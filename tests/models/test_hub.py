"""The hub's own client, against a stand-in hub on loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest

import permsnr_jax as ps
from permsnr_jax.config.paper import paper_models
from permsnr_jax.models.sources import locate
from tests.support import servers, tiny
from tests.support.servers import FIRST, SECOND, TOKEN

pytestmark = pytest.mark.lowest


@pytest.fixture(autouse=True)
def models(hub, llama):
    served = servers.files_of(llama)
    served["part-1.safetensors"] = served.pop("model.safetensors")
    served["model.safetensors.index.json"] = b'{"weight_map": {"any": "part-1.safetensors"}}'
    hub.needed = set(served)
    served |= dict.fromkeys(
        ["consolidated.safetensors", "original/config.json", "model.bin"], b"no"
    )
    hub.models = {"open": served, "gated": served}


@pytest.fixture
def cut_network(hub, monkeypatch):
    with socket.socket() as closed:  # bound but not listening, so it refuses
        closed.bind(("127.0.0.1", 0))
        yield lambda: servers.point_at(monkeypatch, closed.getsockname()[1])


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


@pytest.mark.parametrize("fault", [429, 503, servers.DROP])
def test_a_fault_in_any_kind_of_request_passes(hub, fault, monkeypatch):
    failed = set()

    def once(method, path):
        kind = method, path.startswith("/api"), path.endswith(".safetensors")
        if kind not in failed:
            failed.add(kind)
            return fault

    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.fault = once
    locate("org/open").fetch()
    assert (len(failed), hub.fetched) == (5, hub.needed)


def test_a_dry_run_checks_access_and_writes_nothing(hub, cli, tmp_path, monkeypatch):
    flags = ["--dry-run", *tiny.flags(["org/open", "org/gated"], tmp_path / "run")]
    status, output, log = cli(*flags)
    assert status == 1, log
    assert output.splitlines()[-1] == "1 of 2 models can run.", output
    assert log.startswith("skipping org/gated: gated")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert cli(*flags)[0] == 0
    assert "part-1.safetensors" not in hub.fetched
    assert not (tmp_path / "run").exists()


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
    assert status == 2, log
    assert f"name it org/open@{FIRST}" in log
    assert cli(*tiny.flags(f"org/open@{FIRST}", tmp_path / "run", **more))[0] == 0
    assert [row["model"] for row in ps.open_workdir(tmp_path / "run").table()] == ["org/open"] * 2
    cut_network()
    assert cli(*tiny.flags("org/open", tmp_path / "run", **more))[0] == 0


def test_plan_reports_access_and_fetches_no_weights(hub, cli, tmp_path):
    status, output, log = cli(
        "--mode=plan", *tiny.flags(["org/open", "org/gated"], tmp_path / "run")
    )
    rows = {line.split()[0]: line.split() for line in output.splitlines()}
    assert status == 1, log
    assert rows["org/open"][1] == "reachable"
    assert rows["org/gated"][1] == "gated"
    assert int(rows["org/open"][3]) > int(rows["org/open"][4]) > 0
    assert "part-1.safetensors" not in hub.fetched
    (written,) = (tmp_path / "run").iterdir()
    planned, refused = json.loads(written.read_text())
    assert (written.name, planned["tokens"]) == ("plan.json", int(rows["org/open"][3]))
    assert (planned["error"], refused["setting"], refused["error"][:5]) == (None, "d2m1", "gated")


def test_plan_without_the_hub_uses_built_in_shapes_and_says_so(cut_network, cli, tmp_path):
    cut_network()
    status, output, log = cli(
        "--mode=plan",
        "--config=d2m4",
        f"--workdir={tmp_path}",
        "--config.task.problems=2",
        "--config.dtype=bfloat16",
        "--config.models=" + ",".join(list(paper_models())[:1]),
    )
    assert status == 0, log
    assert "no hub*" in output
    assert "built-in shapes" in output
