"""The report and the study's pages, in headless Chromium."""

import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from benchmarks.report import simulate, write_simulated
from raydialog.evaluation.study import make_study, score_study
from raydialog.storage import Location
from tests.analysis.conftest import report_on

MARKUP = '</script><b id="live">$x^$</b> {{ 7*7 }} =SUM(A1) ' + "long" * 40
COUNTED = "((create) => (blob) => (saves++, create(blob)))(URL.createObjectURL)"
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    profile = f"--user-data-dir={tmp_path_factory.mktemp('profile')}"
    for flag in [*FLAGS.split(), profile, *["--no-sandbox"] * as_root]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def row(response):
    return json.dumps({"context": ["Hi", MARKUP], "reference": MARKUP, "response": response})


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    out = Location.of(tmp_path_factory.mktemp("sweep"))
    grid = {"loss.alpha": [0, 0.1], "note": [MARKUP], "seed": range(4)}
    manifest, rows = simulate(grid, lambda values: 5 * values["loss.alpha"], epochs=3)
    manifest.name = manifest.trials[0].error = MARKUP
    manifest.trials[0].status = "failed"
    write_simulated(out, manifest, rows)
    for trial in manifest.trials:
        (out / trial.name / "responses.jsonl").write(row(MARKUP).encode())
    # Alone in its folder, as when it is sent to someone.
    alone = tmp_path_factory.mktemp("alone") / "report.html"
    alone.write_bytes((report_on([out]) / "index.html").read())
    return alone


@pytest.fixture
def study(tmp_path):
    for name in ("apple", "pear"):
        rows = [
            {"context": [MARKUP * 4, "Yes?", f"Room {n}?"], "response": f"{name}\n{MARKUP}"}
            for n in range(3)
        ]
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    key = make_study(tmp_path / "apple", tmp_path / "pear", tmp_path, raters=2)
    return key, tmp_path / "pages" / "set-1-rater-1.html"


def select(within, selector):
    return within.find_elements("css selector", selector)


def click(browser, element):
    """Selenium by itself scrolls only until the element is under the page's footer."""
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
    element.click()


def open_and_check(browser, page, width):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get(page.as_uri())
    browser.execute_script("document.querySelectorAll('details').forEach(d => d.open = true)")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert MARKUP in browser.execute_script("return document.body.innerText")
    assert not select(browser, "#live")
    assert browser.get_log("browser") == []


@pytest.mark.parametrize("width", [1280, 360])
def test_the_report_opens_with_its_answer_and_draws_every_figure(browser, report, width):
    open_and_check(browser, report, width)
    assert "The reward did not clearly rise" in select(browser, "h2")[0].text
    assert "beats its control on NLL" in select(browser, ".answer")[0].text
    widths = browser.execute_script("return [...document.images].map(i => i.naturalWidth)")
    assert len(widths) == 20 and all(widths)
    assert [cell.text for cell in select(browser, ".responses dd")] == [MARKUP] * 3


@pytest.mark.parametrize("width", [1280, 360])
def test_a_study_s_page_fits_and_shows_markup_as_text(browser, study, width):
    open_and_check(browser, study[1], width)
    assert select(browser, ".responses p")[0].text.splitlines()[1:] == [MARKUP]


def test_next_unanswered_lands_on_the_start_of_a_long_conversation(browser, study):
    open_and_check(browser, study[1], 390)
    for section in select(browser, "section"):
        select(browser, "#next")[0].click()
        box = browser.execute_script("return arguments[0].getBoundingClientRect()", section)
        assert box["height"] > 800 and 0 <= box["top"] < 20
        for button in select(section, "[value=tie]"):
            click(browser, button)


def test_answers_survive_a_reload_and_reach_the_scores(browser, study, tmp_path):
    key, page = study
    downloads = {"behavior": "allow", "downloadPath": str(tmp_path / "answers")}
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", downloads)
    browser.get(page.as_uri())
    for section in select(browser, "section"):
        select(browser, "#next")[0].click()
        side = "A" if select(section, ".responses p")[0].text.startswith("apple") else "B"
        click(browser, select(section, f"[name^=relevance][value={side}]")[0])
        click(browser, select(section, "[name^=diversity][value=tie]")[0])

    browser.get(page.with_name("set-1-rater-2.html").as_uri())
    assert select(browser, "#progress")[0].text == "0 of 6 answered"
    browser.get(page.as_uri())
    browser.refresh()
    assert select(browser, "#progress")[0].text == "6 of 6 answered"

    browser.execute_script("window.saves = 0; URL.createObjectURL = " + COUNTED)
    webdriver.ActionChains(browser).double_click(select(browser, "#save")[0]).perform()
    assert browser.execute_script("return saves") == 1
    assert "as answers-set-1-rater-1.json" in select(browser, "#saved")[0].text
    saved = tmp_path / "answers" / "answers-set-1-rater-1.json"
    WebDriverWait(browser, 20, 0.05).until(lambda _: saved.exists() and saved.stat().st_size)
    relevance, diversity = score_study(key, [saved]).values()
    assert (relevance.wins, relevance.losses, diversity.ties) == (3, 0, 3)
