import dataclasses

import pytest
from playwright.sync_api import expect

from oomwatch.records.postmortem import PostMortem
from oomwatch.report.render import render_report
from tests.support import reports

pytestmark = pytest.mark.browser

# Labels that leave the window, or lie on one another.
CRAMPED = """() => {
  const labels = [...document.querySelectorAll(".chart text")]
    .map((text) => [text.textContent, text.getBoundingClientRect()]).filter(([, box]) => box.width);
  const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 0
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
  return labels.filter(([, box], index) => box.left < 0 || box.right > innerWidth || box.height < 11
    || labels.slice(index + 1).some(([, other]) => overlap(box, other))).map(([text]) => text);
}"""
TIMELINES = {
    "eight GPUs for a week, with a gap": reports.timeline(8, 2740, range(90, 105)),
    "the probe's steps": reports.probed_report().timeline,
    "no GPU": reports.timeline(0),
    "ten seconds": dataclasses.replace(reports.timeline(), start=reports.START + 193, end=reports.START + 203),
    "the log's clock": dataclasses.replace(reports.timeline(0, 10), relative=True),
}


@pytest.fixture
def open_report(visit, tmp_path):
    def open_report(report, **options):
        (tmp_path / "report.html").write_text(render_report(report, "html"))
        return visit((tmp_path / "report.html").as_uri(), offline=True, **options)

    return open_report


def point_at(page, across):
    page.locator(".panel").first.scroll_into_view_if_needed()
    box = page.locator(".panel .track").first.bounding_box()
    return box["x"] + box["width"] * across, box["y"] + 20


def test_the_verdict_the_request_the_fix_and_the_ledger_fit_the_first_screen(open_report):
    page = open_report(reports.probed_report())
    for selector in ("h1", ".culprit .request", ".fix .changes", ".fix .command", ".avoid", ".bar"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("clipboard_interface", [True, False])
def test_the_command_is_copied_exactly(open_report, clipboard_interface):
    report = reports.report()
    report.incident.fixes[0].command = command = (
        """A=1 vllm serve 'my  model' --limit-mm-per-prompt '{"image": 1}' <&"""
    )
    page = open_report(report, permissions=["clipboard-read", "clipboard-write"])
    page.evaluate("window.board = navigator.clipboard; board.writeText('')")
    if not clipboard_interface:
        page.evaluate("void Object.defineProperty(navigator, 'clipboard', {value: undefined})")
    page.locator(".fix button").click()
    page.get_by_text("Copied").wait_for()
    assert page.evaluate("board.readText()") == command


def test_hovering_shows_the_values_and_the_peak(open_report):
    page = open_report(reports.report())
    page.mouse.move(*point_at(page, 122.5 / 220))
    for text in (
        "20:28:42 UTCprefill",
        "GPU 0 in use23.38 GiB",
        "Weights14.00 GiB",
        "KV pool in use58%",
        "rose by 384 MiB",
    ):
        expect(page.locator(".hover")).to_contain_text(text)
    page.mouse.move(1, 1)
    expect(page.locator(".hover")).to_be_hidden()


def test_hovering_near_a_burst_names_its_request(open_report):
    page = open_report(reports.probed_report())
    page.mouse.move(*point_at(page, 101.2 / 220))
    for text in ("mixed", "Prefill 40% and decode 60% of the time", "took 1.43 GiB", "request: cmpl-order-17-0"):
        expect(page.locator(".hover")).to_contain_text(text)
    page.mouse.move(*point_at(page, 140.5 / 220))
    for text in ("Largest decode step1.17 GiB", "request: chatcmpl-talk"):
        expect(page.locator(".hover")).to_contain_text(text)
    page.mouse.move(*point_at(page, 200 / 220))
    expect(page.locator(".hover")).to_contain_text("16 requests was cmpl-order-17-0")


def test_the_keyboard_reaches_a_burst_in_its_own_second(open_report):
    page = open_report(reports.probed_report())
    page.mouse.move(*point_at(page, 98.5 / 220))
    page.locator(".chart").focus()
    for _ in range(4):
        page.keyboard.press("ArrowRight")
        text = page.locator(".hover").inner_text()
        assert ("cmpl-order-17-0" in text) == ("20:28:20" in text)
    assert "20:28:2" in text


def test_the_replay_command_is_copied_exactly(open_report):
    report = reports.probed_report()
    page = open_report(report, permissions=["clipboard-read", "clipboard-write"])
    page.locator(".replay button").click()
    page.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == report.incident.replay


def test_an_awkward_id_neither_runs_nor_widens_the_page(open_report):
    page = open_report(reports.probed_report("<img src=x onerror=alert(1)>\u05d0" + "W" * 300), width=360)
    page.mouse.move(*point_at(page, 100.5 / 220))
    expect(page.locator(".hover")).to_contain_text("<img src=x")
    expect(page.locator(".hover")).to_be_in_viewport(ratio=1)
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_gap_shows_no_values(open_report):
    page = open_report(PostMortem(reports.incident(), reports.timeline(gap=range(88, 110))))
    page.mouse.move(*point_at(page, 99.5 / 220))
    expect(page.locator(".hover")).to_have_text("20:28:19 UTCno data")


def test_values_are_reached_by_keyboard_and_by_touch(open_report):
    page = open_report(reports.report(), width=360, has_touch=True)
    page.locator(".chart").focus()
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    expect(page.locator(".hover")).to_contain_text("20:26:41 UTCload")
    page.touchscreen.tap(*point_at(page, 0.75))
    expect(page.locator(".hover")).to_contain_text("KV growth")
    expect(page.locator(".hover")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("name", TIMELINES)
def test_labels_are_legible_at_any_width(open_report, name):
    page = open_report(PostMortem(reports.incident(), TIMELINES[name]))
    for width in (1200, 730, 360):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(CRAMPED) == [], width
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_dark_follows_the_system_and_paper_stays_light(open_report):
    page = open_report(reports.report(), color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 24, 29)")
    page.emulate_media(media="print")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    expect(page.locator(".fix button")).to_be_hidden()


def test_it_reads_without_scripts(open_report):
    page = open_report(reports.report(), java_script_enabled=False)
    expect(page.locator(".fix .command")).to_contain_text(reports.COMMAND)
    expect(page.locator(".panel.tall")).to_be_visible()
    expect(page.locator(".fix button")).to_be_hidden()


def test_foreign_text_neither_runs_nor_widens_the_page(open_report):
    page = open_report(reports.poisoned(reports.report(), reports.HOSTILE + "W" * 300), width=360)
    page.mouse.move(*point_at(page, 200 / 220))
    expect(page.locator(".hover")).to_contain_text("<img src=x")
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
