"""The base of a plugin's config section. It has a module of its own so that pydantic is imported only for it."""

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    """A pydantic model that is frozen, refuses unknown keys, and costs nothing until a config uses it."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True)
