"""report.html, opened as a file in Chromium."""

import dataclasses
import os
import shutil

import pytest

import permsnr_jax as ps
from permsnr_jax.config.fields import ReportOptions
from permsnr_jax.report.build import write_report
from tests.support import planted, published
from tests.support.hostile import HOSTILE, SCRIPT
from tests.support.made_up import write_workdir

pytestmark = pytest.mark.slow

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, BROWSERS)), None) or pytest.skip("needs Chromium")
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=path, args=flags, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    yield page
    page.close()
    assert errors == []


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """130 questions. The model "copier-0" picks A, unless the question's number ends in 0."""
    folder = tmp_path_factory.mktemp("options")
    config = planted.small_config("mmlu", folder)
    questions = [("art", f"Which is {n}?", [f"{x}{n}" for x in "wxyz"], n % 4) for n in range(130)]
    config.task.file = str(published.mmlu_parquet(folder / "art.parquet", questions))
    config.task.problems, answer = 130, planted.answer
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            planted, "answer", lambda m, n, *rest: answer(m if n % 10 else "blind", n, *rest)
        )
        planted.run(config, ["copier-0", "blind"], folder, patch)
    write_report([folder / "run"], ReportOptions())
    return folder / "run"


def shown(page):
    """The menu's model, the chosen cell, and how many of the listed cells are right."""
    model = page.input_value("#result").partition(",")[0]
    return model, page.get_attribute(".chosen", "id"), page.locator("#grid .cell.a").count()


def test_the_menu_and_the_grid_agree_after_back(page, options, tmp_path):
    page.goto((options / "report.html").as_uri())
    page.click("#cell-5-2")
    first = shown(page)
    page.select_option("#result", index=1)
    second = shown(page)
    assert second == ("blind", "cell-5-2", 304)
    assert first == ("copier-0", "cell-5-2", 122)
    (tmp_path / "other.html").write_text("Another page")
    page.goto((tmp_path / "other.html").as_uri())
    for expected in (second, first):
        page.go_back()
        page.wait_for_function(
            f"() => document.querySelectorAll('#grid .cell.a').length == {expected[2]}"
        )
        assert shown(page) == expected


def test_a_cell_has_an_address_and_names_its_options_and_its_row(page, browser, options):
    page.goto((options / "report.html").as_uri())
    page.click("#next")
    assert page.inner_text("#count") == "Problems 101 to 130 of 130"
    page.click("#cell-121-3")
    sent = browser.new_page()
    sent.goto(page.url)
    assert shown(sent) == shown(page)
    detail = sent.inner_text("#opened")
    assert "From art.parquet, row 122" in detail
    assert "The right answer: C) x121\nThe model's answer: A) z121" in detail
    assert "1: w121; 2: x121; 3: y121; 4: z121" in detail
    assert sent.evaluate(
        "(p => p.scrollHeight <= p.clientHeight)(document.querySelector('.prompt'))"
    )


def test_the_keyboard_moves_in_the_grid_and_over_its_pages(page, options):
    page.goto((options / "report.html").as_uri())
    page.click("#cell-98-0")
    for key in ("ArrowLeft", "ArrowRight", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    assert page.evaluate("document.activeElement.id") == "cell-100-1"
    assert page.inner_text("#opened").startswith("Problem 100, ordering 1")
    page.keyboard.press("Tab")
    assert not page.evaluate("document.activeElement.matches('.cell')")


def test_a_held_key_keeps_moving_and_back_returns_to_the_last_cell(page, options):
    page.goto((options / "report.html").as_uri())
    page.click("#cell-5-2")
    page.click("#cell-0-0")
    for key in ["ArrowDown", "ArrowUp"] * 150 + ["ArrowDown"] * 7:
        page.keyboard.press(key)
    assert shown(page)[1] == "cell-7-0"
    page.wait_for_url("**problem=7&**")
    page.go_back()
    page.wait_for_selector("#cell-5-2.chosen")


def test_a_link_scrolls_to_its_cell_or_section_in_an_open_tab(page, options):
    page.goto((options / "report.html").as_uri())
    tops = [
        page.locator(part).bounding_box()["y"] for part in ("#findings", "nav", "#main", "#grid")
    ]
    assert tops == sorted(tops)
    page.evaluate(
        "location.hash = new URLSearchParams({result: 'copier-0, art, forced choice', problem: 90})"
    )
    page.wait_for_selector("#cell-90-0.chosen")
    assert 0 < page.locator(".chosen").bounding_box()["y"] < page.viewport_size["height"]
    page.click("nav a[href='#remedies']")
    assert page.is_visible("#remedies table")
    assert shown(page)[1] == "cell-90-0"


def test_a_judges_cell_shows_both_responses_before_their_prompts(page, tmp_path, monkeypatch):
    planted.run(planted.small_config("judge", tmp_path), ["blind"], tmp_path, monkeypatch)
    write_report([tmp_path / "run"], ReportOptions())
    page.goto((tmp_path / "run" / "report.html").as_uri())
    assert page.locator(".response").all_inner_texts() == ["Answer: A", "Answer: B"]
    response, prompt = (page.locator(part).last.bounding_box() for part in (".response", ".prompt"))
    assert response["y"] < prompt["y"]


def test_only_the_problems_that_change_can_be_listed(page, options):
    page.goto((options / "report.html").as_uri())
    page.check("#changing")
    assert page.inner_text("#count") == "Problems 1 to 100 of 117"
    assert page.locator("#grid tbody tr").first.locator(".cell").all_inner_texts() == list("1234")
    page.select_option("#result", index=1)
    assert page.inner_text("#count") == "No problem"


@pytest.mark.parametrize(
    "name", ["tables/options.csv", "tables/options.tex", "figures/art_picks.pdf"]
)
def test_a_page_that_was_sent_alone_gives_its_tables_and_figures(name, page, options, tmp_path):
    page.goto(shutil.copy(options / "report.html", tmp_path / "sent.html").as_uri())
    with page.expect_download() as download:
        page.click(f"a[download='{name.partition('/')[2]}']")
    assert download.value.path().read_bytes() == (options / name).read_bytes()


def test_the_grid_is_printed_in_colour_and_whole(page, options):
    page.goto((options / "report.html").as_uri())
    page.emulate_media(media="print")
    style = "(selector) => getComputedStyle(document.querySelector(selector))"
    assert page.evaluate(f"({style})('#grid .cell').printColorAdjust") == "exact"
    assert page.evaluate(f"({style})('.browse .scroll').maxHeight") == "none"
    page.pdf()
    assert page.locator("details:not([open])").count() == 0


def test_a_response_that_was_cut_off_is_marked_and_is_no_change(page, tmp_path, monkeypatch):
    config, outcome = planted.small_config("quick", tmp_path), planted.Outcome
    config.sampling.max_new_tokens = 12

    def cut_off(index, *fields):
        whole = outcome(index, *fields)
        return whole if index % 8 else dataclasses.replace(whole, tokens=[100] * 12, finished=False)

    monkeypatch.setattr(planted, "Outcome", cut_off)
    planted.run(config, ["blind"], tmp_path, monkeypatch)
    write_report([tmp_path / "run"], ReportOptions())
    page.goto((tmp_path / "run" / "report.html").as_uri())
    assert page.locator("#grid .cut").count() == 32
    assert page.inner_text("#opened").startswith("Problem 0, ordering 0: no answer, cut off")
    page.check("#changing")
    assert page.inner_text("#count") == "No problem"


def test_a_cell_opens_its_prompt_and_response_as_text(page, tmp_path):
    write_report([write_workdir(tmp_path, [HOSTILE], preamble=SCRIPT)], ReportOptions())
    page.goto((tmp_path / "report.html").as_uri())
    page.click("#cell-2-3")
    results = ps.open_workdir(tmp_path)
    prompt, responses = results.prompts()[15], results.responses(HOSTILE)
    assert page.title() == f"d2m4: the order of the rules, for {HOSTILE.rpartition('/')[2]}"
    assert page.text_content(".prompt") == f"{prompt['system']}\n\n{prompt['user']}"
    assert page.text_content(".response") == responses[15]["text"]
    assert page.locator("#grid .cell.a").count() == sum(row["correct"] for row in responses)
