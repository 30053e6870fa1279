"""Photograph the report of `oomwatch demo`. From the repository's root, with Chromium on PATH:

python -m docs.images.regenerate
"""

import tempfile
from pathlib import Path

from tests.support.browser import chromium
from tests.support.daemon import Daemon, eventually

FOLDER = Path(__file__).parent
WIDTH, SCALE, MARGIN = 1040, 1.2, 16
MAX_BYTES = 250_000


def demo_report() -> str:
    arguments = ["demo", "--listen", "127.0.0.1:0"]
    with tempfile.TemporaryDirectory() as folder, Daemon(Path(folder), arguments) as demo:
        incident = demo.wait_ready().wait_incidents(2)[-1]
        eventually(lambda: demo.status()["time"] > incident["time"] + 10, "the report to be complete")
        return demo.text(f"/api/v1/incidents/{incident['id']}/report?format=html")


def main() -> None:
    html = demo_report()
    with chromium("--disable-lcd-text", "--font-render-hinting=none") as browser:
        page = browser.new_page(viewport={"width": WIDTH, "height": 900}, device_scale_factor=SCALE)
        page.set_content(html)
        ledger, timeline = page.locator(".ledger").bounding_box(), page.locator(".timeline").bounding_box()
        for name, y, height in (
            ("report.png", 0, ledger["y"] + ledger["height"] + MARGIN),
            ("timeline.png", timeline["y"] - MARGIN, timeline["height"] + 2 * MARGIN),
        ):
            picture = page.screenshot(full_page=True, clip={"x": 0, "y": y, "width": WIDTH, "height": height})
            if len(picture) > MAX_BYTES:
                raise SystemExit(f"{name} would take {len(picture):,} bytes; lower SCALE")
            (FOLDER / name).write_bytes(picture)


if __name__ == "__main__":
    main()
