"""report.html in a real browser, with no network."""

import shutil

import pytest

from gradhooks.report import print_report
from tests.report.generated import EPOCH, MIB, SMALL, Job, append, elastic, evaluating, late

NAMES = [
    "</script><script>document.title='ran'</script>",
    "<img src=x onerror=\"document.title='ran'\">",
    '<a href="x">link</a> <b>bold</b> %{x} {{ 7 * 7 }} [red]text[/red] \x1b[2J',
]
CLIPPED = """[...document.querySelectorAll("section, section text, td")].filter((each) => {
    const box = each.getBoundingClientRect(), frame = each.closest("section").getBoundingClientRect();
    const overflows = each.tagName !== "text" && each.scrollWidth > each.clientWidth + 1;
    return box.width && (overflows || box.left < frame.left || box.right > Math.min(frame.right, 800));
}).map((each) => each.textContent)"""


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
    page = browser.new_page(offline=True, viewport={"width": 800, "height": 900})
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
    Job(parameters=parameters, name=NAMES[0], delay=late(1, 0, ms=90), gbit=1.5).write(tmp_path)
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
    assert page.locator("#step-times-0 .scatterlayer .point").count() == 60
    assert page.locator("#lateness .point").count() == 3
    assert page.locator("#buckets .names").all_inner_texts() == [*NAMES[:2], shown]
    assert NAMES[1] in page.inner_text("#notes")

    page.locator("#timeline .point").last.hover(force=True)
    hover = page.locator("#timeline .hovertext")
    assert all(
        part in hover.text_content() for part in ("rank 2, bucket 2", "in flight from", "8.0 MiB", shown)
    )
    box = hover.bounding_box()
    assert box["x"] >= 0 and box["x"] + box["width"] <= 800 and page.evaluate(CLIPPED) == []
    assert page.title() != "ran" and page.locator("img, a").count() == 0


OVERLAPPING = """[...document.querySelectorAll(".js-plotly-plot")].filter((chart) => {
    const drawn = chart.querySelector(".main-svg").getBoundingClientRect();
    const own = chart.getBoundingClientRect();
    return drawn.bottom > own.bottom + 1 || drawn.height < 150;
}).map((chart) => chart.id)"""
RESIZED = """[...document.querySelectorAll(".js-plotly-plot")].every(
    (chart) => Math.abs(chart._fullLayout.width - chart.clientWidth) < 2)"""


def type_step(page, text):
    page.fill("#step-number", text)
    page.press("#step-number", "Enter")


def test_a_run_with_a_nan_and_a_departure_can_be_explored(tmp_path, visit):
    elastic(tmp_path, first_step=995)
    append(tmp_path, 1, dict(kind="nonfinite", model=0, step=20, ranks=[1], parameter="w", overflow=False))
    page = visit(tmp_path)
    assert "step 1,015" in page.inner_text("h1") and page.inner_text("#step-title").startswith("Step 1,015,")
    assert "ranks 1 to 2 became 0 to 1" in page.inner_text("#step-ranks")

    type_step(page, "1,000")
    page.wait_for_selector("body[data-drawn='1:1000']")
    for text in ("abc", "", "1e3", "-1", "1,0"):
        type_step(page, text)
        assert page.inner_text("#step-message").startswith("That is not a step number")
        assert page.inner_text("#step-title").startswith("Step 1,000,")
    type_step(page, "40")
    page.wait_for_selector("body[data-drawn='0:11']")  # the killed rank did not record steps 9 to 11
    assert page.inner_text("#step-message").startswith("Step 40 is not on this page")
    assert page.inner_text("#step-ranks") == "Rank 0 did not record this step."
    assert page.locator("#timeline .ytick").all_text_contents() == ["rank 1 ", "rank 2 "]

    for chart in ("step-times", "last-rank"):
        assert page.locator(f"#{chart}-0 .scatterlayer .point").count() == 12
        assert page.locator(f"#{chart}-0 .annotation").all_text_contents() == ["1 rank left"]
        assert page.locator(f"#{chart}-1 .annotation").all_text_contents() == ["NaN on rank 1", "1 rank left"]
        assert page.locator(f"#{chart}-1 .shapelayer path").count() == 2

    page.click("#next")
    page.wait_for_selector("body[data-drawn='1:995']")
    page.set_viewport_size({"width": 600, "height": 900})
    page.wait_for_function(f"() => {RESIZED}")
    assert page.evaluate(OVERLAPPING) == []


def test_a_step_with_evaluation_is_shown_and_not_blamed(tmp_path, visit):
    page = visit(evaluating(Job(parameters=SMALL), 2000, ranks=[0]).write(tmp_path))
    assert "evaluation" in page.inner_text("#verdict .key") and "evaluation" not in page.inner_text(
        "#step-title"
    )
    assert page.locator("#slowest tr[data-step='0:24']").count() == 0
    type_step(page, "24")
    page.wait_for_selector("body[data-drawn='0:24']")
    assert page.inner_text("#step-title").endswith("of evaluation")
    assert longest_own_bar(page) == "rank 0: passes under no_grad, 2,000 ms"


@pytest.mark.slow
def test_512_ranks_fit_on_the_page_and_the_late_one_is_shown(tmp_path, visit):
    page = visit(Job(ranks=512, steps=15, gbit=25, latency_ms=0.002, delay=late(317, 1)).write(tmp_path))
    lanes = page.locator("#timeline .ytick").all_text_contents()
    assert len(lanes) == 8 and "rank 317 (late) " in lanes
    assert page.locator("#all-ranks .point").count() == 512 * 4
    assert page.locator("#all-ranks .annotation").text_content() == "rank 317"
    assert page.locator("#lateness .annotation").text_content() == "rank 317"
    assert page.locator("#lateness .xtick").count() < 15
    width, height = page.evaluate("[document.body.scrollWidth, document.body.scrollHeight]")
    assert width <= 800 and height < 4500 and page.evaluate(CLIPPED) == []


def longest_own_bar(page):
    """In the timeline, as its hover text."""
    traces = page.evaluate("document.getElementById('timeline').data")
    work = [each for each in traces if not each["name"].startswith(("waiting", "bucket"))]
    return max(bar for each in work for bar in zip(each["x"], each["hovertext"], strict=True))[1]


def click_step(page, chart, step):
    point = page.locator(f"#{chart} .scatterlayer .point").nth(step)
    point.scroll_into_view_if_needed()
    box = point.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


@pytest.mark.slow
def test_clicking_a_step_shows_the_rank_and_phase_of_its_pause(tmp_path, visit):
    pauses = {(17, 21): [0, 9000, 0], (41, 5): [2000, 0, 0]}
    Job(ranks=24, steps=45, parameters=SMALL, gbit=25).write(tmp_path)
    job = Job(24, 50, SMALL, gbit=25, attempt=1, delay=lambda *at: pauses.get(at, [0, 0, 0]))
    page = visit(job.write(tmp_path))
    assert page.inner_text("#step-title").startswith("Step 62, in attempt 1")

    click_step(page, "step-times-1", 41)
    page.wait_for_selector("body[data-drawn='1:86']")
    assert longest_own_bar(page).startswith("rank 5: before forward, 2,02")
    click_step(page, "step-times-0", 17)
    page.wait_for_selector("body[data-drawn='0:17']")
    assert ": backward, 24" in longest_own_bar(page)

    first = page.locator("#slowest tr[data-step]").first
    cells = first.locator("td").all_inner_texts()
    assert cells[:2] == ["1", "62"] and cells[4:6] == ["rank 21", "in forward"]
    assert float(cells[3].removesuffix(" ms").replace(",", "")) == pytest.approx(9000, abs=10)
    first.click()
    page.wait_for_selector("body[data-drawn='1:62']")
    assert longest_own_bar(page).startswith("rank 21: forward, 9,12")
    top = page.evaluate(
        "(axis => axis.r2d(axis.range[1]))(document.getElementById('step-times-1')._fullLayout.yaxis)"
    )
    assert top > job.lengths.max()

    page.click("#next")
    page.wait_for_selector("body[data-drawn='1:63']")
    page.fill("#step-number", "3")
    page.press("#step-number", "Enter")
    page.wait_for_selector("body[data-drawn='0:3']")
    assert page.evaluate(CLIPPED) == []


@pytest.mark.slow
def test_a_rank_that_is_late_now_and_then_opens_on_a_step_where_it_is(tmp_path, visit):
    page = visit(Job(40, 100, SMALL, gbit=25, delay=late(33, 2, ms=900, every=10)).write(tmp_path))
    assert "rank 33 (late) " in page.locator("#timeline .ytick").all_text_contents()
    assert longest_own_bar(page).startswith("rank 33: backward, 1,14")
    assert page.locator("#late-ranks td").all_inner_texts()[::2] == ["33", "9%"]
