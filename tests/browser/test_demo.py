"""The page of a real `oomwatch demo`, and the reports that it leads to."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import prefix_proxy
from tests.support.daemon import Daemon

pytestmark = pytest.mark.browser


def demo(folder, story):
    return Daemon(folder, ["demo", "--story", story, "--listen", "127.0.0.1:0"])


@pytest.mark.parametrize(
    ("story", "mark", "panel"),
    [
        ("recording", "Replay", "KV pool in use"),
        ("prefill", "Simulated", "Rest of vLLM"),
        ("leftover", "Simulated", "Other processes"),
        ("context", "Simulated", "GPU 0 memory"),
    ],
)
def test_the_page_leads_to_the_storys_report(tmp_path, visit, story, mark, panel):
    with demo(tmp_path, story) as daemon:
        page = visit(daemon.wait_ready().url)
        expect(page.locator(".provenance")).to_contain_text(mark)
        expect(page.locator(".chart")).to_contain_text(panel)
        page.locator("#now .bad a.headline").click()
        expect(page.locator("h1")).to_have_text(daemon.incidents()[-1]["title"])
        expect(page.locator(".provenance")).to_contain_text(mark)
        expect(page.locator(".fix .changes")).to_be_in_viewport()
        expect(page.locator(".chart")).to_contain_text(panel)
        page.close()


def test_the_page_leads_with_the_process_to_stop_and_its_tab_tells_of_the_incident(tmp_path, visit):
    with demo(tmp_path, "leftover") as daemon:
        page = visit(daemon.wait_ready().url)
        expect(page.locator("#now .callout").first).to_contain_text("PID 10947, leftover vLLM) holds 22.3 GiB of GPU 1")
        expect(page).to_have_title(re.compile("^Incident: .*Too little free GPU memory"))
        page.close()


def test_behind_a_path_prefix_it_updates_and_its_report_can_be_saved(tmp_path, visit):
    with demo(tmp_path, "prefill") as daemon, prefix_proxy(daemon.wait_ready().url, "/ops/oomwatch") as proxy:
        # First without the final slash, and after the reload with it.
        page = visit(proxy)
        clock = page.locator("#subject time")
        expect(clock).not_to_have_text(clock.inner_text())
        page.get_by_role("link", name="1h").click()
        expect(page).to_have_url(f"{proxy}/?range=1h")
        page.reload()
        page.locator(".incidents a").first.click()
        expect(page).to_have_url(re.compile(re.escape(f"{proxy}/api/v1/incidents/")))
        expect(page.locator("h1")).to_contain_text("during prefill")
        with page.expect_download() as download:
            page.get_by_role("link", name="HTML").click()
        download.value.save_as(tmp_path / "saved.html")
        page.get_by_role("link", name="Live page").click()
        expect(page).to_have_url(f"{proxy}/")
        page.close()

    saved = visit((tmp_path / "saved.html").as_uri(), offline=True)
    expect(saved.locator(".fix .command")).to_contain_text("vllm serve")
    expect(saved.get_by_role("link")).to_have_count(0)
    # Its left part is the time before the weights were loaded.
    panel = saved.locator(".panel.tall")
    panel.hover(position={"x": 0.8 * panel.bounding_box()["width"], "y": 20})
    expect(saved.locator(".hover")).to_contain_text("Weights")
