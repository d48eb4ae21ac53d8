"""What happens when code asks a fake tensor for its values."""

from __future__ import annotations

import math
import sys
from types import FrameType
from typing import NoReturn

import distcore


def refuse(what: str) -> NoReturn:
    message = f"{what}, but in a rehearsal, the weights and everything computed from them have shapes and no values"
    hint = "the job itself may be fine; to rehearse it, keep the model's branches and shapes independent of such values"
    raise distcore.ConfigError(distcore.Finding.error("needs-real-values", "", message, hint))


def is_asked_by_the_engine() -> bool:
    """The Engine and torch's initialisers read values, such as a norm, that change no allocation."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("torch.nn.init", "torch.optim")):
            return True
        if not module.startswith(("torch.", __package__ or "")) or module.startswith("torch.nn.modules"):
            return bool(module.partition(".")[0] in ("distcore", "distcore_torch"))
        frame = frame.f_back
    return False


class UnknownNumber(float):
    """What ``item()`` returns to a script. It can be logged and added up, but nothing can depend on it."""

    def __new__(cls) -> UnknownNumber:
        return super().__new__(cls, math.nan)

    def _stays_unknown(self, *others: object) -> object:
        return self if all(isinstance(other, int | float) for other in others) else NotImplemented

    def _refuse(self, *others: object) -> NoReturn:
        refuse("this line depends on the number that a tensor's item() returned")


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(UnknownNumber, f"__{_name}__", UnknownNumber._stays_unknown)
    setattr(UnknownNumber, f"__r{_name}__", UnknownNumber._stays_unknown)
for _name in ("neg", "abs", "round"):
    setattr(UnknownNumber, f"__{_name}__", UnknownNumber._stays_unknown)
for _name in ("bool", "int", "index", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(UnknownNumber, f"__{_name}__", UnknownNumber._refuse)
