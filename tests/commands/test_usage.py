import pytest

from permsnr_jax import main
from tests.support import tiny


def test_a_report_refuses_a_field_that_it_would_ignore(stand_in, cli, llama, tmp_path):
    flags = tiny.flags(llama, tmp_path, controls__snr=False)
    assert cli(*flags)[0] == cli("--mode=report", *flags, "--config.batch.slots=7")[0] == 0
    for flag in ("task.score=contains", "task.pattern=(a)", "task.problems=3", "seed=1"):
        status, _, log = cli("--mode=report", f"--workdir={tmp_path}", f"--config.{flag}")
        assert status == 2, log
        assert f"a report shows what was run, with {flag.partition('=')[0]} = " in log


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.task.problem=3", "did you mean task.problems?"),
        ("--config.temperature=0", "did you mean sampling.temperature?"),
        ("--config.task.orderings=25", "only 24 orderings"),
        ("--config.task.settings=(2,201)", "only 201 distinct values"),
        ("--config.task.settings=(0,2)", "depth of 1 or more"),
        ("--config.task.settings=2", "use pairs such as"),
        ("--config.task.problems=0.5", "use a whole number"),
        ("--config.task.file=absent.jsonl", "No such file"),
        ("--config.sampling.top_p=0", "sampling.top_p is 0.0"),
        ("--config.sampling.temperature=nan", "use a number"),
        ("--config.dtype=int8", "use one of auto"),
        ("--config.seed=-1", "seed is -1"),
        ("--config.models=", "models is empty"),
        ("--config.mesh.model=3", "does not divide"),
        ("--config.hosts.count=2", "set hosts.coordinator"),
        ("--config.controls.poolings=middle", "use one of without_first"),
        ("--config=absent.py", "not found"),
        ("--mode=train", "invalid choice"),
        ("--mode=report", "no manifest.json"),
        ("--worker=3", "unrecognized"),
    ],
)
def test_bad_usage_gets_one_line_and_status_2(cli, llama, tmp_path, flag, message):
    status, output, log = cli(*tiny.flags(llama, tmp_path / "run"), flag)
    assert status == 2, log
    assert output == ""
    assert log.count("\n") == 1, log
    assert message in log
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (2, 8, 8, 256)),
        (["--config.seed=1"], (2, 8, 8, 256)),
        (["--config.models=mine"], (1, None, 50, 1024)),
        (["--config.task.file=mine.jsonl"], (2, None, 50, 1024)),
        (["--config=quick", "--config.models=mine"], (1, 8, 8, 256)),
    ],
)
def test_the_demos_sizes_are_for_the_demo_alone(flags, expected, cli, monkeypatch):
    configs = []
    monkeypatch.setitem(main.MODES, "run", lambda config, _: configs.append(config))
    assert cli(*flags)[0] == 0
    ((models, task, sampling),) = ((c.models, c.task, c.sampling) for c in configs)
    assert (len(models), task.problems, task.orderings, sampling.max_new_tokens) == expected
