import re
from pathlib import Path

from permsnr_jax.config.reading import describe_fields

ROOT = Path(__file__).parents[1]


def test_the_walk_through_runs(llama, tmp_path, monkeypatch):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(encoding="utf-8"), re.S
    )
    code, names = "\n".join(blocks), {}
    assert code.count("HuggingFaceTB/SmolLM2-135M-Instruct") == 1
    monkeypatch.chdir(tmp_path)
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(llama)), names)
    assert names["snr"].mean() == names["results"].summary()["snr"]


def test_every_config_field_is_documented():
    text = (ROOT / "docs" / "config.md").read_text(encoding="utf-8")
    assert [
        field
        for field in re.findall(r"--config\.([\w.]+)", describe_fields())
        if f"`{field}`" not in text
    ] == []


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)
