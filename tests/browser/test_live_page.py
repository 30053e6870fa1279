import pytest
from playwright.sync_api import expect

from oomwatch.records.postmortem import PostMortem
from tests.support import reports
from tests.support.browser import prefix_proxy
from tests.support.page_server import page_server

pytestmark = pytest.mark.browser


@pytest.fixture
def server(tmp_path):
    with page_server(tmp_path) as server:
        server.record(reports.report())
        yield server


def test_an_update_keeps_the_range_the_focus_and_the_hover(server, visit):
    page = visit(server.url)
    page.get_by_role("link", name="2m").click()
    expect(page.locator("#timeline")).to_contain_text("2 min up to")
    link = page.locator(".incidents a").first.element_handle()
    link.focus()
    page.locator(".panel.tall").hover()
    expect(page.locator(".hover")).to_contain_text("KV growth")

    new = reports.incident(id="new", title="Another failure", time=reports.START + 240)
    server.record(PostMortem(new))
    server.advance(27, phase="idle", last_incident=reports.mark(new))

    expect(page.locator(".incidents li").first).to_contain_text("Another failure")
    expect(page.locator("#timeline")).to_contain_text("2 min up to 2026-05-28 20:30:47 UTC")
    expect(page.locator(".hover")).to_contain_text("decode")
    assert link.evaluate("link => link === document.activeElement && link.href.includes('a1b2c3d4')")
    page.reload()
    expect(page.locator(".ranges [aria-current]")).to_have_text("2m")


def test_the_probes_figures_appear_when_it_starts_to_send(server, visit):
    page = visit(server.url, width=360)
    expect(page.get_by_text("Working memory by phase")).to_be_hidden()
    server.current = reports.probed_snapshot("<img src=x>" + "W" * 300)
    server.advance(5)
    expect(page.locator(".figures")).to_contain_text("mixed")
    expect(page.locator("[data-key=working] .request").first).to_contain_text("<img src=x>")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_patched_page_equals_a_fresh_one(server, visit):
    page = visit(server.url)
    changes = [{"gpus": [], "warnings": [], "last_incident": None}, {"gpus": reports.snapshot(8).gpus, "provenance": "replay", "last_incident": server.current.last_incident}]  # fmt: skip
    for change, clock in zip(changes, ("20:30:50", "20:31:20"), strict=True):
        server.advance(30, **change)
        expect(page.locator("#subject")).to_contain_text(clock)
        expect(page.locator("#timeline")).to_contain_text(clock)
        fresh = visit(server.url).locator("main").inner_html()
        assert page.evaluate(
            "html => { const main = document.createElement('main'); main.innerHTML = html;"
            " return main.isEqualNode(document.querySelector('main')) }",
            fresh,
        )


@pytest.mark.parametrize("proxied", [False, True])
def test_it_says_when_the_daemon_stops_answering_and_recovers(server, visit, proxied):
    with prefix_proxy(server.url, "/ops") as proxy:
        page = visit(proxy if proxied else server.url, tolerate="Failed to load resource")
        expect(page.get_by_role("alert")).to_be_hidden()
        server.stop()
        expect(page.get_by_role("alert")).to_contain_text("oomwatch is not answering")
        assert page.title().startswith("Out of date")
        server.advance(5, phase="idle")
        server.start()
        expect(page.locator(".figures")).to_contain_text("idle")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_a_hidden_tab_comes_to_tell_of_an_incident(server, visit):
    incident = server.current.last_incident
    server.advance(0, last_incident=None)
    page = visit(server.url)
    expect(page).to_have_title("oomwatch")
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true}), null")
    server.advance(30, last_incident=incident)
    page.evaluate("() => { const now = Date.now; Date.now = () => now() + 30000 }")
    expect(page).to_have_title(f"Incident: {incident.title} · oomwatch")


def test_it_says_when_the_answers_stand_still(server, visit):
    page = visit(server.url)
    page.evaluate("() => { const now = Date.now; Date.now = () => now() + 120000 }")
    expect(page.get_by_role("alert")).to_contain_text("has stopped recording. This page is from 20:30:20 UTC")


def test_under_a_token_it_updates_and_its_links_work(tmp_path, visit):
    with page_server(tmp_path, token="sesame") as server:
        server.record(reports.report())
        page = visit(server.url, http_credentials={"username": "", "password": "sesame"})
        server.advance(5, phase="idle")
        expect(page.locator(".figures")).to_contain_text("idle")
        page.locator(".marks a").click()
        expect(page.locator("h1")).to_have_text("Out of GPU memory during prefill, GPU 0")


def test_a_phone_needs_no_sideways_scrolling(server, visit):
    server.current = reports.poisoned(reports.snapshot(8), reports.HOSTILE + "W" * 300)
    page = visit(server.url, width=360)
    server.advance(5, phase="idle")
    expect(page.locator(".figures")).to_contain_text("idle")
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
