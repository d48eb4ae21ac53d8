"""The base of a plugin's config section. It has a module of its own so that pydantic is imported only for it."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict

from distcore.config.secret import masked, secrets_in


class Options(BaseModel):
    """The base of a plugin's config section: a pydantic model that is frozen and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A Plan that an earlier release pickled lacks the options that have been added since."""
        super().__setstate__(state)
        for name, field in type(self).model_fields.items():
            if name not in vars(self) and not field.is_required():
                vars(self)[name] = field.get_default(call_default_factory=True)

    def __repr_args__(self) -> Iterator[tuple[str | None, object]]:
        for name, value in super().__repr_args__():
            yield name, masked(value) if any(secrets_in("", value)) else value
