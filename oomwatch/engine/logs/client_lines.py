"""Lines that repeat what a client sent or a model wrote. Such text may quote any log."""

import functools
import re
from collections.abc import Sequence

from oomwatch.engine.logs import lifecycle_lines
from oomwatch.engine.logs.line import Line
from oomwatch.engine.logs.phrases import finder
from oomwatch.engine.logs.run_lines import QUIET_LEVELS, V1_WRITERS
from oomwatch.records.failure import Frame

_PARSERS = r"(?:parser|protocol|harmony|backend_(?:xgrammar|guidance|outlines))"
# These also log the engine's errors, at ERROR.
_HANDLERS = r"(?:serving|chat_utils|chat_message|api_router)"
_is_parser, _is_handler = finder(rf"{_PARSERS}[^/]*$"), finder(rf"{_HANDLERS}[^/]*$")
# For modules with names such as utils.py. The client chooses a request's id too.
_is_about_a_request = finder(
    r"^(?:(?:Added|Abort(?:ed|ing)|Finished) r|R)equest\b|[Tt]ool (?:call|name)|^Chat template rej", within=80
)
_is_unknown_model = finder(r"^Error with model|The model `.*` does not exist")
# An application's own logger, with the text in quotes.
_LABELS = (
    "(?:prompt|response|answer|completion|question|query|reply|input|conversation|history|choice)s?"
    "|messages|content|body|payload|(?:generated|input|output|prompt|response)_text|user_message"
)
_OWNER = "(?:user|system|raw|model|llm|chat|request)_"
_TEXT_OPENS = re.compile(r"[:=] ?[\[{b]*\\?['\"]")
_LABELLED = rf"(?i:(?<![\w-])(?:{_OWNER})?(?:{_LABELS}))\\?['\"]?{_TEXT_OPENS.pattern}"
_LABEL = re.compile(_LABELLED)
_is_routine = finder(r"\b(?:info|debug|warn(?:ing)?)\b|^\W*$|^(?:\S+ ){0,4}\{['\"]", re.I)
# An error's own words, and vLLM's settings, may come before such a label.
_is_the_logs_own = finder(r"ERROR|CRITICAL|Error\b|['\"=](?:error|critical|fatal)\b|out of memory|args:|config:")
_ACCESS = re.compile(r' HTTP/1\.[01]\\?" \d{3}')
# A lack of memory reaches the code that handles a request in these classes. Any other class refuses the request.
_is_the_servers_class = finder(r"Memory|Runtime|Accelerator|OSError|Engine|Ray")
_opens_a_quote = finder(
    rf"(?:WARNING|ERROR)\S{{0,12}} \S{{0,12}}?\d\d-\d\d |Error: |(?:{_PARSERS}|{_HANDLERS})\w*\.py:\d"
    rf"|\b[Rr]equest |[Rr]esponse[ _]|Prompt: |Generated text: |{_LABELLED}"
)
_remembered = functools.lru_cache(maxsize=64)(_opens_a_quote)
_DIGITS_AS_ZERO = str.maketrans("123456789", "0" * 9)


def introduces_a_quote(before: str) -> bool:
    """Return whether this start of a line shows the rest to be quoted. Most starts differ only in their digits."""
    return _remembered(before[:2000].translate(_DIGITS_AS_ZERO))


def repeats_a_client(line: Line) -> bool:
    if line.of_request or _is_unknown_model(line.text) or _is_labelled(line.prefix + line.text[:2000]):
        return True
    if _is_parser(line.origin):
        # Of these modules, only the grammars' report a client's error from inside the engine.
        return line.level in QUIET_LEVELS or "backend_" in line.origin or not line.writer.startswith(V1_WRITERS)
    return line.level in QUIET_LEVELS and (_is_handler(line.origin) or _is_about_a_request(line.text))


def _is_labelled(text: str) -> bool:
    # The first search is far quicker, and spares most lines the second.
    label = _TEXT_OPENS.search(text) and _LABEL.search(text)
    return label is not None and _is_routine(before := text[: label.start()]) and not _is_the_logs_own(before)


def heads_a_request_error(line: Line) -> bool:
    """The line repeats the error's message, whoever's it is. The traceback below it tells that."""
    return line.text.startswith("Error in ") and ": " in line.text[:80] and _is_handler(line.origin)


def refuses_request(line: Line, error_name: str, frames: Sequence[Frame]) -> bool:
    """Return whether this error is about a request's content, which it may quote."""
    streaming = any("stream_generator" in frame.function for frame in frames)
    wraps_the_engines = streaming and lifecycle_lines.read_sign(line.text) == "engine_failed"
    of_its_input = "Processor on data=" in line.text or any("structured_output/" in frame.file for frame in frames)
    is_the_servers = _is_the_servers_class(error_name) and not of_its_input
    if is_the_servers or wraps_the_engines or lifecycle_lines.in_engine(frames):
        return False
    return lifecycle_lines.fails_one_request(line.text, line.origin, frames)


def continues(first: Line, line: Line) -> bool:
    """vLLM's logger repeats its prefix on each line of a message. Standard error repeats only the process."""
    if first.stamp:
        return (line.stamp, line.level, line.origin, line.pid) == (first.stamp, first.level, first.origin, first.pid)
    has_two_prefixes = line.prefix.count("pid=") > first.prefix.count("pid=")
    return f"pid={first.pid})" in line.prefix and (line.level is None or has_two_prefixes)


def is_access(text: str) -> bool:
    """A path holds no space, so a frame or an error on this line was run together with it."""
    return _ACCESS.search(text) is not None and "Error: " not in text and '", line ' not in text
