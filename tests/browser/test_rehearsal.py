import pytest
from playwright.sync_api import expect

from oomwatch.report.rehearsal import render_rehearsal
from tests.support.rehearsals import cured, failed

pytestmark = pytest.mark.browser


@pytest.mark.parametrize("rehearsal", [failed(), cured()], ids=["failed", "cured"])
def test_on_a_phone_the_answer_comes_first_and_only_the_table_scrolls_sideways(visit, tmp_path, rehearsal):
    (tmp_path / "rehearsal.html").write_text(render_rehearsal(rehearsal, "html"))
    page = visit((tmp_path / "rehearsal.html").as_uri(), offline=True)
    page.set_viewport_size({"width": 390, "height": 700})
    for first in (page.get_by_role("heading", name=rehearsal.summary), page.locator(".provenance").first):
        expect(first).to_be_in_viewport()
    expect(page.locator(".table tr")).to_have_count(1 + len(rehearsal.loads))
    assert page.evaluate("document.documentElement.scrollWidth") == 390
