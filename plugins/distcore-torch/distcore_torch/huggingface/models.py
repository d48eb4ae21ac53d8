"""Find a Transformers model, and run its own code with some of its modules replaced."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, cast

from torch import nn

import distcore

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def is_a(value: object, class_name: str) -> bool:
    """Like ``isinstance``, without importing the class's library."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


def find_transformer(model: nn.Module) -> PreTrainedModel | None:
    """Return a Transformers model itself, the Transformers model inside a PEFT model, or else None."""
    if not (is_a(model, "PreTrainedModel") or is_a(model, "PeftModel")):
        return None
    return cast(
        "PreTrainedModel | None", next((each for each in model.modules() if is_a(each, "PreTrainedModel")), None)
    )


def refuse(key: str, message: str, hint: str) -> NoReturn:
    raise distcore.ConfigError(distcore.Finding.error("unsupported-setting", key, message, hint))


class _StandIn(nn.Module):
    """Has the attributes of a module, but another ``forward`` and none of its hooks."""

    def __init__(self, original: nn.Module, forward: Callable[..., object]) -> None:
        super().__init__()
        vars(self).update(_original=original, forward=forward)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_original"], name)


@contextmanager
def replaced(model: nn.Module, calls: Mapping[str, Callable[..., object]]) -> Iterator[None]:
    """Inside the block, the model calls these functions in place of the submodules of those names."""
    originals = {name: model.get_submodule(name) for name in calls}
    try:
        for name, call in calls.items():
            model.set_submodule(name, _StandIn(originals[name], call))
        yield
    finally:
        for name, original in originals.items():
            model.set_submodule(name, original)
