"""What users install works away from the checkout."""

import pytest

from tests.support.daemon import Daemon
from tests.support.package import ROOT, install, wheel

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]


@pytest.mark.parametrize("source", [wheel, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_the_demo_runs(tmp_path, source):
    programs = install(source(tmp_path), tmp_path)
    with Daemon(tmp_path, ["demo", "--listen", "127.0.0.1:0"], command=[programs / "oomwatch"], cwd=tmp_path) as demo:
        failure = demo.wait_ready().wait_incidents(2)[-1]
        assert "<svg" in demo.text(f"/api/v1/incidents/{failure['id']}/report?format=html")
        assert "replay" in demo.text("/").lower()
