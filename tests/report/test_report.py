import csv
import dataclasses
import itertools
import json
import os
import re
import shutil
import subprocess

import matplotlib
import numpy as np
import pytest
from matplotlib import font_manager
from matplotlib.text import Text
from safetensors.numpy import load_file, save_file
from scipy import stats

import permsnr_jax as ps
from permsnr_jax.analysis.intervals import Estimate
from permsnr_jax.config.fields import ReportOptions
from permsnr_jax.config.paper import paper_models
from permsnr_jax.report.build import write_report
from permsnr_jax.report.figure_one import figure_one
from permsnr_jax.report.findings import said
from permsnr_jax.report.gather import collect, open_compatible
from permsnr_jax.report.render import canvas
from permsnr_jax.report.render.table import Table
from permsnr_jax.report.sections import paper, snr
from permsnr_jax.report.sections.correlation import correlation_tables
from permsnr_jax.workdir.marking import Final
from tests.support import tiny
from tests.support.hostile import HOSTILE, SCRIPT
from tests.support.made_up import write_workdir


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def sixteen(tmp_path_factory):
    path = write_workdir(
        tmp_path_factory.mktemp("paper"), list(paper_models()), ((2, 4), (2, 7), (3, 4))
    )
    return collect(open_compatible([path]), ReportOptions())


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    path = write_workdir(
        tmp_path_factory.mktemp("hostile"), [HOSTILE, "a/b-1B", "a/c-2B", "a/d-3B"], preamble=SCRIPT
    )
    write_report([path], ReportOptions())
    return path


def test_table_one_and_the_family_checks_match_scipy(sixteen):
    def rho(entries):
        return stats.spearmanr(
            *([getattr(e.summary, key) for e in entries] for key in ("accuracy", "snr"))
        )[0]

    entries, row = sixteen.by_setting()["d2m7"], paper.table_one(sixteen).rows[1]
    assert row["spearman"] == pytest.approx(rho(entries))
    columns = zip(
        *(
            (
                e.summary.accuracy,
                e.summary.snr,
                float(re.search(r"([\d.]+)[Bb]\b", e.model)[1]),
            )
            for e in entries
        ),
        strict=True,
    )
    accuracy, snrs, size = map(stats.rankdata, columns)
    partial = stats.pearsonr(
        *(x - np.polyval(np.polyfit(size, x, 1), size) for x in (accuracy, snrs))
    )[0]
    p = 2 * stats.t.sf(abs(partial) * np.sqrt(13 / (1 - partial**2)), 13)
    assert (row["partial_spearman"], row["partial_p"]) == pytest.approx((partial, p))
    robustness, variants, _ = correlation_tables(sixteen)
    kept = {r["models_kept"]: r for r in robustness.rows if r["setting"] == "d2m7"}
    assert (kept["only Qwen2.5"]["models"], kept["without Qwen2.5"]["models"]) == (11, 5)
    assert kept["without Llama"]["spearman"].value == pytest.approx(
        rho([e for e in entries if "Llama" not in e.model])
    )
    within = [stats.gmean(e.summary.within_by_layer[1:]) for e in entries]
    (term,) = (r for r in variants.rows if (r["setting"], r["snr"]) == ("d2m7", "within"))
    assert term["accuracy"] == pytest.approx(stats.spearmanr(accuracy, within)[0])
    assert (len(variants.rows), len(variants.columns)) == (3 * 7, 2 + 3)


def test_published_values_appear_for_the_papers_study_only(sixteen):
    assert "published_spearman" not in paper.table_one(sixteen).columns
    full = [
        dataclasses.replace(e, final=Final(e.summary.changed(problems=100, orderings=50), [], []))
        for e in sixteen.entries
    ]
    rows = paper.table_one(dataclasses.replace(sixteen, entries=full[:-1])).rows
    assert [row.get("published_spearman") for row in rows] == [0.862, 0.729, None]


def test_figure_one_has_no_overlapping_labels(sixteen):
    with canvas.style([]):
        figure = figure_one([*sixteen.by_setting().values()], "accuracy")
    figure.draw_without_rendering()
    assert (len(figure.axes), figure.get_figwidth()) == (3, 6.5)
    assert figure.bbox.containsx(figure.legends[0].get_window_extent().x1)
    for axes in figure.axes:
        assert sum(bars.has_xerr and bars.has_yerr for bars in axes.containers) == 16
        assert "position baseline" in axes.get_legend_handles_labels()[1]
        assert [text.get_text() for text in axes.texts] == [str(n) for n in range(1, 17)]
        boxes = [Text.get_window_extent(text).padded(-1) for text in axes.texts]
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_the_answer_tables_count_what_the_responses_hold(hostile):
    responses = ps.open_workdir(hostile).responses("a/b-1B")
    errors, invariance = (
        read_csv(hostile / "tables" / f"{name}.csv") for name in ("errors", "invariance")
    )
    assert sum(
        float(errors[1][k]) for k in ("correct", "other_chain", "intermediate", "other", "unparsed")
    ) == pytest.approx(1)
    row = next(r for r in invariance if (r["model"], r["measure"]) == ("a/b-1B", "accuracy"))
    assert row["agreement"] == ""  # the responses were sampled
    assert float(row["reference"]) == pytest.approx(
        sum(r["correct"] for r in responses if not r["ordering"]) / 6
    )
    assert float(row["shuffled"]) == pytest.approx(
        sum(r["correct"] for r in responses if r["ordering"]) / 30
    )


def test_the_page_opens_with_the_study_and_what_it_found(hostile):
    opening = (hostile / "report.html").read_text(encoding="utf-8").partition("<details id=")[0]
    for expected in (
        "<h1>d2m4: does the order of the rules matter?",
        "4 models (",
        "and 144 prompts",
        "a chain of 2 rules",
        "Across 4 models",
    ):
        assert expected in opening
    assert all(row["user"] in opening for row in ps.open_workdir(hostile).prompts()[:2])


def test_accuracy_by_position_counts_what_the_prompts_show(hostile):
    results, hits = ps.open_workdir(hostile), {}
    for prompt, row in zip(results.prompts(), results.responses("a/b-1B"), strict=True):
        values = re.findall(r"^G\(.*= (.*)", prompt["user"], re.M)
        hits.setdefault(values.index(str(prompt["answer"])) + 1, []).append(row["correct"])
    rows = read_csv(hostile / "tables" / "accuracy_by_position.csv")
    wanted = {"model": "a/b-1B", "measure": "accuracy", "among": "final rules"}.items()
    found = {int(row["position"]): float(row["accuracy"]) for row in rows if row.items() >= wanted}
    assert found == {position: np.mean(at_position) for position, at_position in hits.items()}


def test_numbers_print_without_exponents():
    row = {"a": 2.78e-17, "b": -3e-18, "c": 0.000213, "d": Estimate(0.1, -1e-4, 0.2), "x_p": 1e-9}
    cells = Table("", "", [row]).cells()[1]
    assert cells == ["0.000", "0.000", "0.000213", "0.100 [0.000, 0.200]", "< 0.000001"]


def test_a_tiny_value_shows_beside_a_wide_interval():
    assert Table("", "", [{"snr": Estimate(1.3e-5, 0, 0.05)}]).cells()[1] == [
        "0.000013 [0.000, 0.050]"
    ]


def test_the_models_panels_share_their_axis(sixteen):
    with canvas.style([]):
        (figure,) = next(snr.drawings(sixteen)).pages
    assert len({axes.get_ylim() for axes in figure.axes}) == 1


def test_the_papers_findings_are_short_and_open_with_the_correlations(sixteen):
    findings = said(sixteen).findings
    rhos = [f"{row['spearman']:.2f} in {row['setting']}" for row in paper.table_one(sixteen).rows]
    assert re.fullmatch(f"Across 16 models, .* is {'.*'.join(rhos)}.*", findings[0])
    assert len(" ".join(findings).split()) <= 150


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="it needs LaTeX")
def test_a_tall_latex_table_breaks_across_pages_and_fits_the_line(sixteen, tmp_path):
    table = paper.headline(sixteen)
    text = dataclasses.replace(table, rows=table.rows * 3).latex(
        {e.model: e.label for e in sixteen.entries}
    )
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx,longtable}\textwidth=6.5in"
    (tmp_path / "t.tex").write_text(preamble + r"\begin{document}" + text + r"\end{document}")
    for _ in range(2):
        command = ["pdflatex", "-interaction=nonstopmode", "t.tex"]
        log = subprocess.run(
            command, cwd=tmp_path, check=True, capture_output=True, text=True
        ).stdout
    assert "Overfull" not in log
    assert re.search(r"\([2-9] pages", log)


def test_a_figure_loses_no_glyph(monkeypatch):
    has_no = os.path.join(matplotlib.get_data_path(), "fonts", "ttf", "STIXGeneral.ttf")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [has_no])
    with canvas.style(["aの模"]):
        assert matplotlib.rcParams["font.family"] == ["DejaVu Sans", "STIXGeneral"]
    assert canvas.fitted("aの模", 30) == r"aの\u6a21"


def test_a_report_leaves_out_the_models_that_it_is_told_to(cli, hostile, tmp_path):
    workdir = shutil.copytree(hostile, tmp_path / "copy")
    (workdir / "figures" / "mine.png").touch()

    def reported(*flags, figures=False):
        status, output, log = cli("--mode=report", "--workdir", workdir, *flags, figures=figures)
        assert status == 0, log
        return [row["model"] for row in read_csv(workdir / "results.csv")], output

    assert reported("--config.report.exclude==*,c-2B")[0] == ["a/b-1B", "a/d-3B"]
    models, output = reported("--config.models=a/b-1B,a/c-2B", figures=True)
    assert models == ["a/b-1B", "a/c-2B"]
    assert "Left out on request" in output
    assert "n/a" not in output
    assert "<td>n/a" not in (workdir / "report.html").read_text().replace(' class="long"', "")
    assert not list(workdir.glob("*/correlation_by_depth.*"))
    assert (workdir / "figures" / "mine.png").exists()
    assert len(reported()[0]) == 4
    for field in ("models", "report.exclude"):
        status, _, log = cli("--mode=report", "--workdir", workdir, f"--config.{field}=a/typo")
        assert status == 2, log
        assert f"{field} names a/typo" in log
    assert (
        "a report shows what was run, with seed = 0"
        in cli("--mode=report", "--workdir", workdir, "--config.seed=3")[2]
    )


def test_a_report_can_keep_one_checkpoint_of_a_run(cli, tmp_path):
    write_workdir(tmp_path, ["run/checkpoint-1", "run/checkpoint-2", "run", "a/other"])
    for flag, kept in {
        "models=run/checkpoint-1": "run/checkpoint-1",
        "report.exclude=run": "a/other",
    }.items():
        assert cli("--mode=report", "--workdir", tmp_path, f"--config.{flag}")[0] == 0
        assert [row["model"] for row in read_csv(tmp_path / "results.csv")] == [kept]


def test_a_models_name_stays_text_in_every_form(hostile):
    assert read_csv(hostile / "results.csv")[0]["model"] == "'" + HOSTILE
    latex, markdown = (
        (hostile / "tables" / f"results.{form}").read_text() for form in ("tex", "md")
    )
    assert r"b\textgreater{} \& \$\textbackslash{}bad\{\$ 50\%" in latex
    assert r"=cmd\|\<b\>x\_1" in markdown
    page = (hostile / "report.html").read_text(encoding="utf-8")
    assert "<b>x_1" not in page
    assert not re.search(r"""(src|href)=["'](?!data:|#)""", page)
    assert (hostile / "figures" / "figure1.pdf").read_bytes().startswith(b"%PDF")


def test_a_latex_table_has_short_names_and_aligned_numbers():
    rows = [
        {"model": "org/long", "gain": Estimate(-0.25, -0.5, 0.125), "snr": 0.00012, "n": 7},
        {"model": "b_c", "gain": Estimate(0.5), "snr": 0.5, "n": 100},
    ]
    lines = Table("gains", "Gains", rows, "In 95% of runs.").latex({"org/long": "long"}).split("\n")
    assert lines[2] == r"\caption{Gains. In 95\% of runs.}"
    assert lines[5:12] == [
        r"\begin{tabular}{lr@{ }lrr}",
        r"\toprule",
        r"model & \multicolumn{2}{c}{gain} & SNR & n \\",
        r"\midrule",
        r"long & $-$0.250 & {[}$-$0.500, 0.125] & 0.00012 & 7 \\",
        r"b\_c & 0.500 &  & 0.500\phantom{00} & 100 \\",
        r"\bottomrule",
    ]


def test_a_report_rescores_and_joins_workdirs_finished_or_not(cli, tmp_path):
    first = write_workdir(tmp_path / "first", ["a/b-1B", "a/c-2B", "a/unsized"])
    second = write_workdir(tmp_path / "second", ["a/d-3B", "a/e-4B"])
    (second / "d2m4" / "a--e-4B" / "summary.json").unlink()
    summary = first / "d2m4" / "a--b-1B" / "summary.json"
    right = json.loads(summary.read_text())
    summary.write_text(json.dumps(right | {"accuracy": -1}))

    status, output, log = cli(
        "--mode=report", "--workdir", first, "--workdir", second, "--config.report.sizes=a/c-2B=9"
    )
    assert status == 0, log
    assert "a/e-4B is not finished" in output
    rows = read_csv(first / "combined" / "results.csv")
    assert float(rows[0]["accuracy"]) == right["accuracy"]
    assert [float(row["size"]) for row in rows] == [1e9, 9e9, 1000, 3e9]

    other = write_workdir(tmp_path / "other", ["a/f-1B"], problems=7, seed=1)
    status, _, log = cli("--mode=report", "--workdir", first, "--workdir", other)
    assert status == 2, log
    assert "differ in task.problems" in log


@pytest.mark.slow
def test_a_report_shows_the_spread_between_seeds(cli, tmp_path):
    models = ["a/b-1B", "a/c-2B", "a/d-3B", "a/e-4B"]
    workdirs = [write_workdir(tmp_path / str(seed), models, seed=seed) for seed in range(3)]
    status, output, log = cli("--mode=report", *(f"--workdir={w}" for w in workdirs), figures=True)
    assert status == 0, log
    assert "Results across seeds" in output
    combined, tables = workdirs[0] / "combined", [ps.open_workdir(w).table() for w in workdirs]
    assert [row["seed"] for row in read_csv(combined / "results.csv")] == list("000011112222")
    for row, *seed_rows in zip(read_csv(combined / "tables" / "seeds.csv"), *tables, strict=True):
        for name in ("accuracy", "snr"):
            values = [seed_row[name] for seed_row in seed_rows]
            assert float(row[f"{name}_sd"]) == pytest.approx(stats.tstd(values))
            assert float(row[f"{name}_mean"]) == pytest.approx(stats.tmean(values))
    rhos = [stats.spearmanr([(r["accuracy"], r["snr"]) for r in table])[0] for table in tables]
    (row,) = read_csv(combined / "tables" / "correlation_seeds.csv")
    assert float(row["spearman_sd"]) == pytest.approx(stats.tstd(rhos))
    assert "How much does the seed matter?" in (combined / "report.html").read_text()


def test_equal_weights_count_once(stand_in, cli, llama, tmp_path):
    others = [tiny.write(tmp_path / f"other-{seed}", "llama", seed) for seed in (1, 2)]
    copy, resaved, nearly = (shutil.copytree(llama, tmp_path / name) for name in "abc")
    tensors = load_file(llama / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    save_file(
        {f"module.{name}": tensor for name, tensor in tensors.items()},
        resaved / "model.safetensors",
    )
    tiny.edit_json(resaved / "generation_config.json", top_k=3)
    tensors = load_file(llama / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][5, 7] += 1e-6
    save_file(tensors, nearly / "model.safetensors")
    converted = cli("--mode=convert", f"--config.models={llama}", f"--workdir={tmp_path}")[
        1
    ].strip()

    models = [llama, *others, copy, resaved, nearly, converted]
    status, output, log = cli(*tiny.flags(models, tmp_path / "run", task__problems=2))
    collection = collect(open_compatible([tmp_path / "run"]), ReportOptions())
    assert [entry.number for entry in collection.by_setting()["d2m1"]] == [1, 2, 3, 6]
    assert status == 0, log
    assert output.count("has the same weights as tiny-1B") == 3, output
    assert len(read_csv(tmp_path / "run" / "results.csv")) == 7


@pytest.mark.parametrize(
    ("name", "parameters", "size"),
    [
        ("stabilityai/stablelm-2-1_6b", 1_644_515_328, 1.6e9),
        ("me/sft-500M-tokens-7B", 7_615_616_512, 7e9),
        ("me/sft-500M-tokens", 7_615_616_512, 7_615_616_512),
        ("me/llama_3_8b", 8_030_261_248, 8e9),
        ("mistralai/Mixtral-8x7B", 46_702_792_704, 46_702_792_704),
        ("Qwen/Qwen3-30B-A3B", 30_532_122_624, 30e9),
    ],
)
def test_a_names_size_counts_where_the_parameters_bear_it_out(
    cli, name, parameters, size, tmp_path, monkeypatch
):
    monkeypatch.setattr("tests.support.made_up.parameters", lambda _: parameters)
    assert cli("--mode=report", "--workdir", write_workdir(tmp_path, [name]))[0] == 0
    assert float(read_csv(tmp_path / "results.csv")[0]["size"]) == size


def test_what_is_published_names_no_private_folder(stand_in, cli, tmp_path, monkeypatch):
    home = tmp_path / "Jo Private"
    monkeypatch.setenv("HOME", str(home))
    for seed, name in enumerate(
        ["sft-a/checkpoint-1", "sft-a/checkpoint-2", "sft-b", "sft-c", "sft-d"]
    ):
        tiny.write(home / "runs" / name, "llama", seed)
    (home / "runs" / "sft-c" / "model.safetensors").write_text("its reason names this file")
    models = ["~/runs/sft-*", f"random:{home}/runs/sft-b", home / "runs" / "gone"]
    fields = {"report__exclude": home / "runs" / "sft-d", "report__sizes": "sft-b=3,~/runs/x=1"}
    flags = tiny.flags(models, home / "study", task__problems=2, **fields)
    assert cli(*flags, figures=True)[0] == 1
    for pattern in ("*.csv", "*.html", "tables/*", "figures/*"):
        for path in (home / "study").glob(pattern):
            text = re.sub(rb'base64,[^"]*', b"", path.read_bytes())
            assert not re.search(rb"Private|runs/|pytest-", text), path
    rows = read_csv(home / "study" / "results.csv")
    assert [row["model"] for row in rows] == [
        *("sft-a/checkpoint-1", "sft-a/checkpoint-2", "sft-b", "random:sft-b")
    ]
    assert float(rows[2]["size"]) == 3e9
    page = (home / "study" / "report.html").read_text(encoding="utf-8")
    assert "sft-c was skipped: model.safetensors is truncated" in page
    assert "delete [a path] and download it again" in page
