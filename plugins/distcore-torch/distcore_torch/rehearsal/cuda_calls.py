"""Handle a script's own calls of CUDA, whether or not this machine has a GPU."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

import distcore
from distcore_torch.rehearsal import internals

#: The functions of ``torch.cuda`` that change no allocation.
_IGNORED = ("reset_peak_memory_stats", "set_device", "synchronize")


def install() -> None:
    initialise_autocast = torch.autocast.__init__

    def autocast_on_cpu(context: torch.autocast, device_type: str, *arguments: Any, **keywords: Any) -> None:
        initialise_autocast(context, "cpu" if device_type == "cuda" else device_type, *arguments, **keywords)

    torch.autocast.__init__ = autocast_on_cpu  # type: ignore[method-assign, assignment]
    torch.Tensor.pin_memory = lambda tensor, *_: tensor  # type: ignore[method-assign]
    vars(torch.cuda).update(dict.fromkeys(_IGNORED, lambda *_, **__: None), is_available=lambda: False)
    internals.on_first_use_of_cuda(_refuse)


def _refuse() -> NoReturn:
    message = "this line uses CUDA directly, and a rehearsal has no GPU"
    hint = "the job itself may be fine; use strategy.device, or let the Engine move the model and the batches"
    raise distcore.ConfigError(distcore.Finding.error("needs-real-device", "", message, hint))
