"""Where a daemon serves its reports."""

from urllib.parse import quote


def report_path(id: str, format: str = "html") -> str:
    """The path from the live page. It is relative, so it also works behind a path prefix."""
    return f"api/v1/incidents/{quote(id, safe='', errors='replace')}/report?format={format}"


def report_url(public_url: str, id: str) -> str:
    return f"{public_url.rstrip('/')}/{report_path(id)}"
