"""Lines for a terminal: wrapped, aligned, optionally coloured. All text passes through `printable` here."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Literal

from oomwatch.report.safe import printable

WIDTH = 100

Style = Literal["bold", "dim", "bad", "warn", "good"]
_CODES: dict[Style, str] = {"bold": "1", "dim": "2", "bad": "1;31", "warn": "1;33", "good": "1;32"}
_MAX_LABEL_WIDTH = 28


class Console:
    def __init__(self, color: bool = False) -> None:
        self._color = color
        self.lines: list[str] = []

    def write(
        self,
        text: str,
        style: Style | None = None,
        label: str = "",
        label_style: Style | None = None,
        indent: int = 0,
        wrap: bool = True,
    ) -> None:
        """A paragraph at `indent`, with `label` in the margin. Commands and quotations shouldn't wrap."""
        text, label = printable(text), printable(label)
        parts = textwrap.wrap(text, WIDTH - indent, break_long_words=False, break_on_hyphens=False) if wrap else [text]
        margin = self._paint(label, label_style) + " " * max(indent - len(label), 1 if label else 0)
        for part in parts or [""]:
            self.lines.append((margin + self._paint(part, style)).rstrip())
            margin = " " * indent

    def gap(self) -> None:
        if self.lines and self.lines[-1]:
            self.lines.append("")

    def heading(self, text: str) -> None:
        self.gap()
        self.write(text, "bold")

    def rows(self, rows: Sequence[tuple[str, str]], heading: str) -> None:
        """Labelled values in two columns. Without rows, the heading is left out too."""
        if not rows:
            return
        self.heading(heading)
        width = min(max(len(label) for label, _ in rows), _MAX_LABEL_WIDTH)
        for label, value in rows:
            self.write(value, label=f"  {label}", label_style="dim", indent=width + 4 if width else 2)

    def table(self, rows: Sequence[Sequence[str]], indent: int = 0, notes: Sequence[Sequence[str]] = ()) -> None:
        """Aligned columns that don't wrap. The first row is their heading. Each row's `notes` go below it."""
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for number, row in enumerate(rows):
            line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
            self.write(line.rstrip(), None if number else "dim", indent=indent, wrap=False)
            for note in notes[number] if notes else ():
                self.write(note, "dim", indent=indent + 4)

    def bullets(self, items: Iterable[str], heading: str) -> None:
        for number, item in enumerate(items):
            if number == 0:
                self.heading(heading)
            self.write(item, label="  -", indent=4)

    def text(self) -> str:
        """All that was written, without a final newline."""
        return "\n".join(self.lines).rstrip("\n")

    def _paint(self, text: str, style: Style | None) -> str:
        return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if self._color and style and text else text
