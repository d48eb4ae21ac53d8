"""The ``torch`` section of a config."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

import distcore


class TorchOptions(distcore.Options):
    """How the Engine uses torch's own machinery."""

    compile: bool = Field(
        default=False, description="Compile each unit with `torch.compile`, or the whole model if it has no units."
    )
    cast_parameters: bool | None = Field(
        default=None,
        description="FSDP2: gather parameters in the job's `precision`, which halves their traffic and memory. "
        "It is on by default in bf16. With `false` only autocast applies, as in every other layout.",
    )
    units: tuple[str, ...] = Field(
        default=(),
        description="The names of the module classes to shard one by one, where the script passes no `units`.",
    )
    recompute: bool = Field(default=False, description="Recompute the units' activations, as `recompute=True` does.")
    schedule: Literal["1f1b", "gpipe"] = Field(default="1f1b", description="The order of a pipeline's passes.")
    find_unused_parameters: bool = Field(
        default=False, description="Not needed: with either value, a step may leave any parameter without a gradient."
    )

    def casts_parameters(self, plan: distcore.Plan) -> bool:
        """Whether FSDP2 gathers parameters in half precision under ``plan``."""
        is_wanted = plan.precision == "bf16" if self.cast_parameters is None else self.cast_parameters
        return is_wanted and plan.parallel.zero_stage > 1 and plan.precision != "fp32"
