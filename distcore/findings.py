"""What a check found wrong, as data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from distcore.redact import hide_passwords, hide_url_passwords

#: The fields of a Finding that may quote a value.
_QUOTING_FIELDS = ("message", "hint", "file")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One problem with a job."""

    #: An error stops the job, and a warning does not.
    severity: Literal["error", "warning"]
    #: A stable name for this kind of problem, such as ``batch-mismatch``.
    code: str
    #: The dotted config key at fault, if there is one.
    key: str = ""
    #: What is wrong.
    message: str
    #: How to fix it.
    hint: str = ""
    #: The file that set the key, if it is known.
    file: str | None = None
    #: The line of the key in that file, if it is known.
    line: int | None = None

    def __post_init__(self) -> None:
        # A malformed line such as `passwd:hunter2` can turn a password into a key.
        for name, hide in (("key", hide_passwords), *((name, hide_url_passwords) for name in _QUOTING_FIELDS)):
            text = getattr(self, name)
            if isinstance(text, str):
                object.__setattr__(self, name, hide(text))

    @classmethod
    def error(cls, code: str, key: str, message: str, hint: str = "") -> Finding:
        """A problem that stops the job. The arguments are the attributes of the same names."""
        return cls(severity="error", code=code, key=key, message=message, hint=hint)

    @classmethod
    def warning(cls, code: str, key: str, message: str, hint: str = "") -> Finding:
        """A problem that does not stop the job. The arguments are those of ``error``."""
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
    close = difflib.get_close_matches(word.lower()[:100], names, n=1)
    if close:
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(names)}" if names else "remove it"
