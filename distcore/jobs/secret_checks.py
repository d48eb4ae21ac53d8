"""Keep secrets out of a submitted job, which whoever can see it on the cluster can read."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from distcore.config.secret import secrets_in
from distcore.errors import PluginError
from distcore.findings import Finding
from distcore.interfaces.registry import get_registry
from distcore.interfaces.target import Target
from distcore.jobs.credentials import arguments_with_credentials, keys_with_credentials
from distcore.plan.resolved import Plan

_CODE = "literal-secret"
_MESSAGE = "a secret that is written into a job can be read by whoever can see the job"
_REFERENCE_HINT = "write ${env:NAME}, and set NAME where the ranks run"


class SecretChecks:
    """The findings about one submission's secrets. With ``is_allowed``, a mere suspicion is only a warning."""

    def __init__(self, target: type[Target], is_allowed: bool) -> None:
        self._target = target
        self._is_allowed = is_allowed

    def in_arguments(self, arguments: Sequence[str]) -> Iterator[Finding]:
        for name in arguments_with_credentials(arguments):
            yield self._suspected(name, f"remove it, and {self._target.secret_hint}")

    def in_files(self, places: Iterable[str]) -> Iterator[Finding]:
        for place in places:
            yield self._suspected(place, f"take it out of this file of the snapshot, and {self._target.secret_hint}")

    def in_config(self, plan: Plan, target_names: Collection[str]) -> Iterator[Finding]:
        """The job carries every backend's section, even one that is unused or whose plugin is not installed."""
        sections = plan.config.sections
        for name, values in (("env", plan.env), (self._target.name, sections.get(self._target.name))):
            for key in keys_with_credentials(name, values):
                yield self._suspected(key, f"remove it, and {self._target.secret_hint}")
        for name, values in sections.items():
            if name in target_names:
                continue
            is_used = name in plan.sections
            options = plan.sections[name] if is_used else _validate_unused(name, values)
            hint = _REFERENCE_HINT if is_used else f"remove this section, or {_REFERENCE_HINT}"
            certain = [key for key, secret in secrets_in(name, options) if not secret.is_reference]
            for key in certain:
                yield Finding.error(_CODE, key, _MESSAGE, hint)
            for key in keys_with_credentials(name, values):
                if key not in certain:
                    yield self._suspected(key, hint)

    def _suspected(self, key: str, hint: str) -> Finding:
        if self._is_allowed:
            return Finding.warning(_CODE, key, _MESSAGE, hint)
        return Finding.error(_CODE, key, _MESSAGE, f"{hint}; if it is no secret, pass --allow-secrets")


def _validate_unused(name: str, values: object) -> object:
    """The section's options, in which secrets have their type. None if no installed plugin can read it."""
    try:
        owner = get_registry().find("strategies", name)
        return owner and owner.Options and owner.Options.model_validate(values)
    except (PluginError, ValueError):
        return None
