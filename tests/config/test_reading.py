import json
import re

import pytest
from ml_collections import ConfigDict

import permsnr_jax as ps
from permsnr_jax.config.reading import validated
from permsnr_jax.tasks.settings import make_settings
from tests.support import tiny
from tests.support.paths import ROOT


def test_a_config_may_be_a_path(stand_in, llama, tmp_path):
    values = {"models": [str(llama)], "task": {"problems": 2, "orderings": 2}}
    values["sampling"] = {"max_new_tokens": 0}
    (tmp_path / "own.py").write_text(f"def get_config():\n    return {values!r}")
    assert len(ps.run(tmp_path / "own.py", tmp_path / "run").table()) == 1
    with pytest.raises(ps.UsageError, match="config is a dict"):
        ps.run(values, tmp_path / "run")


CONFIGS = ROOT / "configs"


def test_a_misspelt_field_in_a_config_file(cli, tmp_path):
    text = "import permsnr_jax as ps\ndef get_config():\n  ps.default_config().task.problem = 3\n"
    (tmp_path / "mine.py").write_text(text)
    status, _, log = cli("--config", tmp_path / "mine.py")
    assert status == 2, log
    assert log.count("\n") == 1, log
    assert "problems" in log


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.py")), ids=lambda path: path.stem)
def test_a_bundled_config_runs_by_name(path, stand_in, cli, tmp_path):
    """The configs of data sets need a file, and say so. test_datasets gives them one."""
    model = tiny.write(tmp_path / "model", "llama", max_position_embeddings=4096)
    flags = [f"--config.models={model}", "--config.task.problems=2", "--config.task.orderings=2"]
    status, _, log = cli(f"--config={path.stem}", *flags, f"--workdir={tmp_path}")
    if "task.file=FILE" in path.read_text():
        assert status == 2, log
        assert "set task.file" in log
    else:
        names = ps.open_workdir(tmp_path).settings
        assert status == 0, log
        assert len(ps.open_workdir(tmp_path).table()) == len(names)
        assert path.stem in names or not re.fullmatch(r"d\dm\d", path.stem)


@pytest.mark.parametrize(("problems", "used"), [(None, (100, 150)), (100, (100, 100))])
def test_a_config_means_the_same_after_a_trip_through_json(problems, used, tmp_path):
    (file := tmp_path / "a.json").write_text(json.dumps([{"lines": ["a", "b"], "answer": 1}] * 150))
    config, counts = ps.default_config(), []
    config.task.problems = problems
    for config.task.file in (None, str(file)):
        task = validated(ConfigDict(json.loads(config.to_json()))).task
        counts += [len(setting.problems) for setting in make_settings(task, 0)]
    assert tuple(counts) == used


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        ("models", "a/b, c", ("a/b", "c")),
        ("models", "('a/b','c')", ("a/b", "c")),
        ("models", "(a/b,c)", ("a/b", "c")),
        ("task.settings", "((2,4),(3,4))", ((2, 4), (3, 4))),
        ("task.settings", "2,7", ((2, 7),)),
        ("sampling.temperature", "0", 0.0),
        ("task.problems", "None", None),
        ("bench.peer_ways", "", ()),
        ("keep_pooled", "false", False),
        ("report.sizes", "a/b-2.5=1.5,c=7", (("a/b-2.5", 1.5), ("c", 7.0))),
    ],
)
def test_flags_are_read_as_people_type_them(field, text, value):
    found = validated(ps.default_config(), {field: text})
    for name in field.split("."):
        found = getattr(found, name)
    assert found == value
