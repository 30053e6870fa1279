"""The lines of a traceback, as Python, IPython, rich and pytest print them."""

import functools
import re

from oomwatch.engine.logs.phrases import finder
from oomwatch.records.failure import Frame

_FUNCTION = r"(<\w{1,20}>|[\w.*]{1,200})"
_FRAME = re.compile(
    rf"""File\ ?\\?["“']([^"”'\n]{{1,500}}?)\\?["”'],\ ?line\ ?\d+,?(?:\ ?in\ ?{_FUNCTION})?""", re.VERBOSE
)
# A notebook's "File x.py:1, in f(...)" or "x.py in f(...)", with a link in Colab; rich's "x.py:1 in f"; pytest's
# "x.py:1: in f"; and a frame that lost its start.
_OTHER_FRAME = re.compile(
    rf"""[│|\s]{{0,12}}(?:File\ )?\[?(\S{{1,500}}?\.py)(?::\d+[,:]?|",\ line\ \d+,|(?::\d+)?\]\(\S{{1,500}}\),?)?
    \ in\ (?:\w{{1,80}}\.<locals>\.)?{_FUNCTION}(?:\(|[\s│|]*$)""",
    re.VERBOSE,
)
_CUT_FRAME = re.compile(r"\s{0,12}File \"(\S{0,400}/vllm/\S{1,100}?)(?:\".{0,9})?$")
_ONLY_FUNCTION = re.compile(rf"\s{{0,40}}in {_FUNCTION}\s*")
_CELL = re.compile(r"Cell In ?\[\d*\], line \d|\[?<ipython-input-")
_NAMED_METHOD = re.compile(
    r"(?:while processing method|Error executing method|Invocation of|Call to(?= \w+ method failed)"
    r"|RPC call to|ray::\w+\.) ?'?([a-z_]{4,80})"
)
_ERROR_NAME = r"[A-Z_]\w{0,80}?(?:Error|Exception|Interrupt|Failed|Timeout)|Exception|OutOfResources"
_ERROR_HEAD = re.compile(rf"[\s`\"'*]{{0,12}}(?:\w{{1,60}}\.){{0,8}}({_ERROR_NAME})(?:\(\w+\))?(?::|\(['\"]|\s*$)")
_ERROR_INSIDE = re.compile(r"\b([A-Z]\w{2,60}Error)(?:: |\(['\"])")
_ANY_HEAD = re.compile(r"(?:\w{1,60}\.){0,8}([A-Z]\w{2,80})(?:: |$)")
# The code that a traceback shows may spell out an error that didn't happen.
is_source_code = finder(
    r"^\s*(?:[│|❱\s]{1,12}\d{1,6} |-*> *\d{1,6} |\d{1,6}  |(?:raise|except|if|elif|assert|return|def|class|with) "
    r"|logger\.|print\(|f?[\"'](?!\w{1,40}[\"']:)|#|\w+ = )",
    within=200,
)
_PACKAGE_ROOTS = ("/site-packages/", "/dist-packages/")


def is_header(text: str) -> bool:
    return "Traceback (most recent call" in text


def frames_in(text: str) -> list[Frame]:
    return list(_remembered_frames(text) if len(text) < 500 else _frames(text))


def _frames(text: str) -> list[Frame]:
    if "File" in text and (found := _FRAME.findall(text)):
        return [_frame(path, function) for path, function in found]
    if ".py" in text and (other := _OTHER_FRAME.match(text)):
        return [_frame(other[1], other[2])]
    if _CELL.match(text):
        return [Frame("<cell>", "<module>")]
    cut = _CUT_FRAME.match(text)
    return [_frame(cut[1], "")] if cut else []


_remembered_frames = functools.lru_cache(maxsize=1024)(_frames)


def join_rows(above: str, text: str) -> str:
    """A frame that rich, or a paste, broke over two rows. Empty for any other pair of lines."""
    if above.rstrip().endswith(",") and _ONLY_FUNCTION.fullmatch(text) and _FRAME.search(above):
        return f"{above.rstrip()} {text.strip()}"
    if not (above.startswith("│ /") and text.startswith("│ ")):
        return ""
    first, second = above.strip("│ "), text.strip("│ ")
    return (
        f"{first} {second}" if re.search(r"\.py:\d+(?: in)?$", first) and not second[:1].isdigit() else first + second
    )


def after_frames(text: str) -> str:
    """What follows the last frame on a line, where a paste ran a whole traceback together."""
    if "Error" not in text:
        return ""
    ends = [match.end() for match in _FRAME.finditer(text)]
    rest = text[ends[-1] :] if ends else ""
    error = _ERROR_INSIDE.search(rest)
    return rest[error.start() :] if error and "raise " not in rest[: error.start()][-40:] else ""


def named_method(text: str) -> Frame | None:
    """The worker method that a message says has failed."""
    match = _NAMED_METHOD.search(text, 0, 400)
    return Frame("", match[1]) if match else None


def error_name(text: str, in_traceback: bool = False) -> str | None:
    """The class of the exception that this line states."""
    match = _ERROR_HEAD.match(text) or (_ANY_HEAD.match(text) if in_traceback else None)
    return match[1] if match else None


def quoted_error_name(text: str) -> str | None:
    """The same behind a prefix that isn't known, or within another message."""
    match = _ERROR_INSIDE.search(text, 0, 300)
    return match[1] if match else None


def _frame(path: str, function: str) -> Frame:
    path = path.replace("\\", "/").replace(" ", "")
    # Markdown reads the underscores of `__init__` as bold.
    function = "__init__" if function == "init" else function.replace("**", "__")
    root = max(_PACKAGE_ROOTS, key=path.rfind)
    if root in path:
        path = path.rpartition(root)[2]
    elif "/vllm/" in path:
        path = "vllm/" + path.rpartition("/vllm/")[2]
    elif not path.startswith("vllm/"):
        path = "/".join(path.split("/")[-2:])
    return Frame(path, function.rstrip(".").rpartition(".")[2])
