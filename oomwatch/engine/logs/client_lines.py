"""Lines that repeat what a client sent or a model wrote. Such text may quote any log."""

import re
from collections.abc import Sequence

from oomwatch.engine.logs.lifecycle_lines import fails_one_request, in_engine, read_sign
from oomwatch.engine.logs.line import Line
from oomwatch.engine.logs.phrases import finder
from oomwatch.engine.logs.run_lines import QUIET_LEVELS
from oomwatch.records.failure import Frame

_PARSERS = r"parser|protocol|harmony|backend_(?:xgrammar|guidance|outlines)"
# These also log the engine's errors, at ERROR.
_HANDLERS = r"serving|chat_utils|chat_message"
_is_parser, _is_handler = finder(_PARSERS), finder(_HANDLERS)
_is_refusal = finder(r"Error with model |The model `|Failed to apply \w+ on data=", within=200)
# For modules with names such as utils.py. The client chooses a request's id too.
_is_about_a_request = finder(
    r"^(?:(?:Added|Abort(?:ed|ing)|Finished) r|R)equest|[Tt]ool (?:call|name)|^Chat template rej", within=80
)
# The id has ended, so any more text on the stored line is the log's own again.
names_only_an_id = finder(r"^\w+ request \S+\.\s*$")
_ACCESS = re.compile(r' HTTP/1\.[01]\\?" \d{3}')
# A lack of memory reaches the code that handles a request in these classes. Any other class refuses the request.
_is_the_servers_class = finder(r"Memory|Runtime|Accelerator|OSError|Engine|Ray")
# For a line that wasn't taken apart: what stands before some words shows them to be quoted.
introduces_a_quote = finder(
    rf"(?:WARNING|ERROR)\S{{0,12}} \S{{0,12}}?\d\d-\d\d |Error: |(?:{_PARSERS}|{_HANDLERS})\w*\.py:\d"
    r"|\b[Rr]equest |[Rr]esponse[ _]|Prompt: |Generated text: ",
    re.ASCII,
)


def repeats_a_client(line: Line) -> bool:
    if line.of_request or _is_parser(line.origin) or _is_refusal(line.text):
        return True
    return line.level in QUIET_LEVELS and (_is_handler(line.origin) or _is_about_a_request(line.text))


def refuses_request(line: Line, error_name: str, frames: Sequence[Frame]) -> bool:
    """Return whether this error is about a request's content, which it may quote."""
    streaming = any("stream_generator" in frame.function for frame in frames)
    wraps_the_engines = streaming and read_sign(line.text) == "engine_failed"
    if _is_the_servers_class(error_name) or wraps_the_engines or in_engine(frames):
        return False
    return fails_one_request(line.text, line.origin, frames)


def is_access(text: str) -> bool:
    """A path holds no space, so a frame or an error on this line was run together with it."""
    return _ACCESS.search(text) is not None and "Error: " not in text and '", line ' not in text
