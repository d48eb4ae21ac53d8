"""Every exception and warning that distcore raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable

from distcore.findings import Finding, errors_in
from distcore.redact import hide_url_passwords


class DistcoreError(Exception):
    """The base of distcore's errors. Its text names the cause and the fix."""

    def __str__(self) -> str:
        return hide_url_passwords(super().__str__())


class ConfigError(DistcoreError, ValueError):
    """The job's description is wrong."""

    def __init__(self, findings: Iterable[Finding] | Finding | str) -> None:
        if isinstance(findings, str):
            findings = Finding.error("invalid-config", "", findings)
        #: Every problem, warnings included.
        self.findings: list[Finding] = [findings] if isinstance(findings, Finding) else list(findings)
        super().__init__("\n".join(map(str, errors_in(self.findings) or self.findings)))

    @classmethod
    def of(cls, key: str, message: str, hint: str, *, code: str = "invalid-value") -> ConfigError:
        """An error with one finding.

        Args:
            key: The config key or the argument that is wrong.
            message: What is wrong with it.
            hint: The fix.
            code: The kind of finding.
        """
        return cls(Finding.error(code, key, message, hint))

    def __reduce__(self) -> tuple[type[ConfigError], tuple[list[Finding]]]:
        return type(self), (self.findings,)


class DetectionError(DistcoreError):
    """The process's variables are malformed or contradict each other."""


class LaunchError(DistcoreError):
    """The job cannot be started or joined here."""


class PluginError(DistcoreError):
    """A plugin, or the framework behind it, is missing or broken."""


class SubmitError(DistcoreError):
    """A cluster did not accept a job, or lost track of it."""


class DistcoreWarning(UserWarning):
    """The category of the warnings that distcore issues."""
