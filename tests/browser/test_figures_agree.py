"""At the failure of each demo story, the hover, the ledger and the text give the same figures."""

import re

import pytest
from playwright.sync_api import expect

from oomwatch.demo.stories import STORIES
from oomwatch.records.units import GIB, KIB, MIB
from tests.support.daemon import Daemon

pytestmark = pytest.mark.browser

# The phase, and the requests running and the pool's use that vLLM's own dump gives in the recording.
AT_FAILURE = {
    "recording": ("prefill", "1", "4%"),
    "prefill": ("prefill", "4", "18%"),
    "leftover": ("load", None, None),
    "context": ("load", None, None),
}
# The text gives sizes to a tenth of a GiB, and some figures here are made of two.
ROUNDING = 0.11 * GIB


def size(text):
    number, unit = re.search(r"([\d.]+) (B|KiB|MiB|GiB)", text).groups()
    return float(number) * {"B": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB}[unit]


def about(figure):
    return pytest.approx(figure, abs=ROUNDING)


def rows(page, selector, label, value):
    return {row.locator(label).inner_text(): row.locator(value).inner_text() for row in page.locator(selector).all()}


def hover_at_failure(page, pixels=0):
    cross = page.locator(".marks circle").last
    cross.scroll_into_view_if_needed()
    box = cross.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2 + pixels, box["y"] + box["height"] / 2)
    return page.locator(".hover div").evaluate_all(
        "rows => rows.map(row => [...row.querySelectorAll('span')].map(span => span.textContent))"
    )


@pytest.mark.parametrize("story", STORIES)
def test_the_hover_the_ledger_and_the_text_agree(tmp_path, visit, story):
    phase, running, pool = AT_FAILURE[story]
    with Daemon(tmp_path, ["demo", "--story", story, "--listen", "127.0.0.1:0"]) as daemon:
        page = visit(daemon.wait_ready().url)
        expect(page.locator(".marks circle")).to_have_count(1)
        (_, live_phase), *on_live_page = hover_at_failure(page, -1)
        page.locator("#now a.headline").click()
        expect(page.locator("h1")).to_contain_text(f"during {phase}")

        (time, hovered_phase), *hovered = at_cross = hover_at_failure(page, -1)
        assert hover_at_failure(page, -4) == at_cross
        hover, impact = dict(hovered), rows(page, ".impact div", "dt", "dd")
        assert time in page.locator(".details").inner_text()
        assert hovered_phase.split()[0] == live_phase.split()[0] == phase
        for figures in (hover, dict(on_live_page)):
            assert figures.get("Running") == impact.get("Requests running") == running
            assert figures.get("Waiting") == impact.get("Requests waiting")
            assert figures.get("KV pool in use") == impact.get("KV pool in use") == pool

        ledger = {part: size(text) for part, text in rows(page, ".ledger li", "span", "b").items()}
        held = {label: size(text) for label, text in hover.items() if text.endswith("iB")}
        for part in ("Weights", "Other processes"):
            assert held.get(part, 0) == about(ledger.get(part, 0)), part
        if running:
            assert held["KV pool, used"] + held["KV pool, free"] == about(ledger["KV pool"])

        gpu, total = page.locator(".ledger h2 small").inner_text().split(", ")
        at_worst = size(total) - ledger["Headroom"]
        assert size(rows(page, ".rows div", "dt", "dd")[gpu]) == about(at_worst)
        assert size(page.locator(".panel-head small").first.inner_text()) == about(at_worst)
        # The worst peak may have come earlier.
        assert held[f"{gpu} in use"] <= at_worst + ROUNDING
        if free := re.search(r"([\d.]+ \w+)(?: of [\d.]+ GiB)? were free", page.locator(".summary").inner_text()):
            expect(page.locator(".hover")).to_contain_text(f"{free[1]} were free when it failed")
            assert held[f"{gpu} in use"] >= size(total) - size(free[1]) - ROUNDING
        page.close()
