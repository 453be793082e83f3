import re

import pytest

import permsnr_jax as ps
from permsnr_jax import main
from permsnr_jax.config.reading import field_table
from permsnr_jax.report.sections.paper import RESULT_COLUMNS
from tests.support import planted, published, tiny
from tests.support.paths import ROOT


@pytest.mark.slow
def test_the_walk_through_runs(llama, tmp_path, monkeypatch):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(encoding="utf-8"), re.S
    )
    code, names = "\n".join(blocks), {}
    assert code.count("HuggingFaceTB/SmolLM2-135M-Instruct") == 1
    monkeypatch.chdir(tmp_path)
    config = planted.small_config("mmlu", tmp_path)
    config.models = (str(llama),)
    ps.run(config, "runs/mmlu")
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(llama)), names)
    assert names["snr"].mean() == names["results"].summary()["snr"]


def test_the_manual_and_the_command_line_explain_each_field_alike(cli):
    text, printed = (ROOT / "docs" / "config.md").read_text(encoding="utf-8"), cli("--fields")[1]
    for name, default, meaning in field_table():
        assert f"| `{name}` | {default or 'empty'} | {meaning} |" in text
        assert f"--config.{name}={default}\n    {meaning.replace('`', '')}\n" in printed


def test_the_help_is_short_and_names_every_mode_and_config(capsys):
    with pytest.raises(SystemExit):
        main.main(["--help"])
    text = capsys.readouterr().out
    assert len(text.splitlines()) <= 50
    assert all(re.search(rf"^  {mode} +\w", text, re.M) for mode in [*main.MODES, "report"])
    assert all(path.stem in text for path in (ROOT / "configs").glob("*.py"))


def test_every_exported_key_is_documented(stand_in, cli, llama, tmp_path):
    assert cli(*tiny.flags(llama, tmp_path, controls__forced_choice=True))[0] == 0
    results = ps.open_workdir(tmp_path)
    tables = results.prompts(), results.orderings(), results.responses(), results.measurements()
    keys = {*results.summary(), *RESULT_COLUMNS}
    keys |= {key for table in tables for key in table[0]}
    keys |= {key.removeprefix("shuffled_") for key in results.controls()}
    text = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    assert [key for key in keys if f"`{key}`" not in text] == []


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8"))
        for file, anchor in links:
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*?)\??$", target.read_text(encoding="utf-8"), re.M)
                assert anchor in [
                    title.lower().replace(" ", "-").replace("'", "") for title in titles
                ], anchor


def test_the_config_of_ones_own_runs(stand_in, cli, llama, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "tasks.md").read_text(), re.S)
    assert len(list(filter(None, code.splitlines()))) <= 10
    (tmp_path / "judge.py").write_text(code)
    records = [{"query": f"Why {n}?", "results": ["So.", "No."], "best": 1} for n in range(3)]
    file = published.json_lines(tmp_path / "judged.jsonl", records)
    flags = f"--config.task.file={file}", f"--config.models={llama}", f"--workdir={tmp_path}/run"
    assert cli("--config", tmp_path / "judge.py", *flags)[0] == 0
    prompt = ps.open_workdir(tmp_path / "run").prompts()[1]
    assert prompt["user"] == "Why 0?\n\nResult A: No.\nResult B: So.\n\nThe best result is Result"
    assert prompt["answer"] == "A"


def test_the_changelog_starts_with_this_version():
    versions = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)
    assert versions[0] == ps.__version__
