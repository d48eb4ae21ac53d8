"""What a check found wrong, as data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One problem with a job: a stable ``code``, the dotted ``key`` at fault, and a ``hint`` that fixes it."""

    severity: Literal["error", "warning"]
    code: str
    key: str = ""
    message: str
    hint: str = ""
    file: str | None = None
    line: int | None = None

    @classmethod
    def error(cls, code: str, key: str, message: str, hint: str = "") -> Finding:
        """A problem that stops the job."""
        return cls(severity="error", code=code, key=key, message=message, hint=hint)

    @classmethod
    def warning(cls, code: str, key: str, message: str, hint: str = "") -> Finding:
        """A problem that the job survives."""
        return cls(severity="warning", code=code, key=key, message=message, hint=hint)

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        head = ": ".join(part for part in (place, self.severity, self.key, self.message) if part)
        return f"{head} [{self.code}]" + (f"\n  fix: {self.hint}" if self.hint else "")


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A hint for a name that is not among ``choices``: the closest one, or else all of them."""
    import difflib

    names = sorted(choices)
    if close := difflib.get_close_matches(word.lower()[:100], names, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(names)}" if names else "remove it"
