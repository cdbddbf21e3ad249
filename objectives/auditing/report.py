"""The result of an audit, which prints in a terminal and in a notebook."""

import html
import textwrap
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    """One fault.

    Attributes:
        check: A short, stable name for the kind of fault, such as `"temperature"`.
        message: The key or head, the figure, the likely cause and the fix.
    """

    check: str
    message: str


@dataclass(frozen=True)
class Note(Finding):
    """Something that is worth knowing, but is not a fault."""


@dataclass(frozen=True, repr=False)
class AuditReport:
    """The result of `audit`. It is true when nothing was found.

    Attributes:
        findings: The faults.
        notes: Things that are worth knowing but are not faults, such as a gap that a `Correction` covers.

    Examples:
        >>> AuditReport([Finding("no_signal", "Every advantage is 0.")])
        Audit: 1 finding.
          [no_signal] Every advantage is 0.
    """

    findings: list[Finding]
    notes: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [self._title()]
        for label, message in self._items():
            lines.append(
                textwrap.fill(f"[{label}] {message}", 100, initial_indent="  ", subsequent_indent="    ")
            )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        items = "".join(
            f"<li><b>{html.escape(label)}</b>: {html.escape(text)}</li>" for label, text in self._items()
        )
        return f"<p><b>{self._title()}</b></p>" + (f"<ul>{items}</ul>" if items else "")

    def _title(self) -> str:
        count = len(self.findings)
        return f"Audit: {count or 'no'} finding{'' if count == 1 else 's'}."

    def _items(self) -> list[tuple[str, str]]:
        notes = [(f"note, {note.check}", note.message) for note in self.notes]
        return [(finding.check, finding.message) for finding in self.findings] + notes
