"""The ``torch`` section of a config."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

import distcore


class TorchOptions(distcore.Options):
    """How the Engine uses torch's own machinery."""

    find_unused_parameters: bool = Field(
        False, description="DDP: let a step leave some parameters without a gradient, at the price of a graph search."
    )
    cast_parameters: bool = Field(
        False,
        description="FSDP2 with bf16 or fp16: gather parameters in that type, which halves their traffic. "
        "Otherwise only autocast applies, as in every other layout.",
    )
    units: tuple[str, ...] = Field(
        (), description="The names of the module classes to shard one by one, where `prepare` is given no `units`."
    )
    recompute: bool = Field(False, description="Recompute the units' activations, as `prepare(recompute=True)` does.")
    schedule: Literal["1f1b", "gpipe"] = Field("1f1b", description="The order of a pipeline's passes.")
