"""Archives, and the exports of log stores. One that can't be read line by line is named, with the way to convert it."""

import json
import re

from oomwatch.engine.logs.envelopes import MESSAGE_KEYS, record_in
from oomwatch.engine.logs.prefixes import VLLM_PREFIX

_UNPACK, _JOURNAL = "archive: unpack it first, and name the logs in it", "journalctl --all -o short-iso"
_ARCHIVES = {
    rb"PK\x03\x04|PK\x05\x06": f"a zip {_UNPACK}",
    rb"(?s:.{257})ustar(?:\x0000|  \0)": f"a tar {_UNPACK}",
    rb"7z\xbc\xaf|Rar!\x1a": f"a 7z or RAR {_UNPACK}",
    rb"\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18": "a zstd archive: unpack it first, with zstd -d",
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18": "an lz4 archive: unpack it first, with lz4 -d",
    rb"\x1f\x9d|LZIP\x01|\x89LZO|\xff\x06\0\0sNaPpY": "a compress, lzip, lzop or Snappy archive: unpack it first",
    rb"LPKSHHRH": f"a binary file of journald: print it with {_JOURNAL} --file FILE",
}
_COLUMN = rf'"?(?i:@?(?:{"|".join(MESSAGE_KEYS)}|body|content))"?'
_EXPORTS = {
    r"__CURSOR=|.{20,60} \[s=\w{32};i=|(?:    )?MESSAGE=": f"journalctl's export or verbose form: use {_JOURNAL}",
    r'\{\s+"[A-Z_]+" : ': "journalctl's json-pretty form: convert it with jq -c . FILE",
    r'\[\s*\{\s*"line"\s*:': "Grafana's JSON download: convert it with jq -c '.[]' FILE",
    r'\{[^[]{0,200}"resultType"\s*:\s*"streams"': (
        "an answer of Loki's API: convert it with jq -r '[.data.result[].values[]] | sort_by(.[0])[][1]' FILE"
    ),
    rf'(?=(?:.*[,;\t])?{_COLUMN}[,;\t\r\n])"?[\w@ ]{{0,40}}"?[,;\t](?! )[\w @.,;\t"/-]+\r?\n': (
        "a CSV export: download the log as text instead"
    ),
}
_NOT_JSON = re.compile(r'^[ \t]*(?!true|false|null)[^\s"{}[\]\d-]', re.MULTILINE)
# journalctl writes a message that holds a colour code or a carriage return as a list of its bytes.
_BYTE_LIST = re.compile(rb'("MESSAGE" ?: ?)\[([\d, ]+)\]')


def archive_form(head: bytes) -> str | None:
    return next((form for mark, form in _ARCHIVES.items() if re.match(mark, head)), None)


def export_form(text: str) -> str | None:
    """None for a head that can be read line by line."""
    if any(record_in(line) for line in text.split("\n", 20)[:20]):
        return None
    for mark, form in _EXPORTS.items():
        # A title, or the command that made the export, may stand above it.
        if re.match(rf"(?:.*\n){{0,3}}(?:{mark})", text[:8000]):
            return form
    is_json = re.match(r'\s*[{[]\s*["{[]', text) and not _NOT_JSON.search(text)
    if is_json and (VLLM_PREFIX.search(text) or "Error: " in text):
        return "JSON in an unknown layout: export the log as text, or as one JSON record on each line"
    return None


def with_text_messages(block: bytes) -> bytes:
    """Return journalctl's JSON lines with every message as a string."""

    def as_text(match: re.Match[bytes]) -> bytes:
        message = bytes(int(number) % 256 for number in re.findall(rb"\d{1,3}", match[2]))
        return match[1] + json.dumps(message.decode("utf-8", "replace")).encode()

    return _BYTE_LIST.sub(as_text, block)
