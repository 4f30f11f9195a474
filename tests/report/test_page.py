"""report.html in a real browser, with no network."""

import shutil

import pytest

from gradhooks.report import print_report
from tests.report.generated import EPOCH, MIB, Job, append, late

NAMES = [
    "</script><script>document.title='ran'</script>",
    "<img src=x onerror=\"document.title='ran'\">",
    '<a href="x">link</a> <b>bold</b> %{x} {{ 7 * 7 }} [red]text[/red] \x1b[2J',
]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def visit(browser):
    page = browser.new_page(offline=True, viewport={"width": 1200, "height": 900})
    page.set_default_timeout(120_000)
    problems, requests = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))

    def visit(path):
        print_report(path)
        page.goto((path / "report.html").as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    yield visit
    page.close()
    assert problems == [] and len(requests) == 1


def test_every_part_is_drawn_and_names_stay_text(tmp_path, visit, capsys):
    parameters = [(name, 8 * MIB, share) for name, share in zip(NAMES, (0.2, 0.6, 1.0), strict=True)]
    Job(parameters=parameters, name=NAMES[0], delay=late(1, 0)).write(tmp_path)
    append(tmp_path, 0, dict(kind="event", time=EPOCH, level="warning", message=NAMES[1], ranks=[]))
    page = visit(tmp_path)
    shown = NAMES[2].replace("\x1b", r"\x1b")
    terminal = capsys.readouterr().out
    assert shown in terminal and "\x1b" not in terminal

    assert page.inner_text("h1").startswith("Rank 1 holds the job up")
    assert [t.strip() for t in page.locator("#timeline .ytick").all_text_contents()] == [
        "rank 0",
        "rank 1 (late)",
        "rank 2",
    ]
    assert page.locator("#timeline .point").count() == 3 * (4 + 3)  # each rank's phases and buckets
    assert page.locator("#step-times .scatterlayer .js-line").count() == 2
    assert page.locator("#lateness .point").count() == 3
    assert page.locator("#buckets .names").all_inner_texts() == [*NAMES[:2], shown]
    assert NAMES[1] in page.inner_text("#notes")

    page.locator("#timeline .point").last.hover(force=True)
    assert shown in page.locator("#timeline .hovertext").text_content()
    assert page.title() != "ran" and page.locator("img, a").count() == 0


def test_512_ranks_fit_on_the_page_and_the_late_one_is_shown(tmp_path, visit):
    page = visit(Job(ranks=512, steps=15, gbit=25, latency_ms=0.002, delay=late(317, 1)).write(tmp_path))
    lanes = page.locator("#timeline .ytick").all_text_contents()
    assert len(lanes) == 8 and "rank 317 (late) " in lanes
    assert page.locator("#all-ranks .point").count() == 512 * 4
    assert page.locator("#lateness .annotation").text_content() == "rank 317"
    assert page.locator("#lateness .xtick").count() < 15
    width, height = page.evaluate("[document.body.scrollWidth, document.body.scrollHeight]")
    assert width <= 1200 and height < 3500
