"""Text from logs and processes, made harmless to show."""

import re

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)


def printable(text: str) -> str:
    """One line in which control, bidi and other invisible characters are spelled out as escapes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else _spell(character) for character in text)


def printable_command(command: str) -> str:
    """A command line that still runs as it was: an invisible character in quotes becomes `$'\\x0a'`."""

    def requote(quoted: re.Match[str]) -> str:
        mark = quoted[0][0]
        if mark == "\\":
            return quoted[0]
        return "".join(each if each.isprintable() else f"{mark}{_shell_escape(each)}{mark}" for each in quoted[0])

    return command if command.isprintable() else printable(_QUOTED.sub(requote, command))


def _shell_escape(character: str) -> str:
    data = character.encode(errors="surrogateescape" if "\udc80" <= character <= "\udcff" else "replace")
    return "$'" + "".join(f"\\x{byte:02x}" for byte in data) + "'"


def _spell(character: str) -> str:
    return " " if character.isspace() else character.encode("unicode_escape").decode("ascii")
