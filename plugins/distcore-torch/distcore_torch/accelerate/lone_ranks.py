"""Notice that Accelerate has taken each rank of a job for a job of its own, as it does where it finds no GPU."""

from __future__ import annotations

import os
import sys


def why_ranks_are_separate(*, has_own_group: bool) -> str | None:
    """The cause and the fix, if this has happened.

    A script that has made its own process group may use a library that merely asks Accelerate where it runs. It has a
    fault only if it has also made an ``Accelerator``.
    """
    world_size = os.environ.get("WORLD_SIZE", "1")
    state = sys.modules.get("accelerate.state")
    if state is None or world_size == "1" or (has_own_group and not state.is_initialized()):
        return None
    # Asking through a PartialState would create that state, if the script has not.
    shared = getattr(state.PartialState, "_shared_state", {})
    if shared.get("num_processes") != 1:
        return None
    return (
        f"runs as a one-process job, and so do the others of the {world_size} ranks, because Accelerate found no "
        "device that it distributes over; on CPUs, pass --set env.ACCELERATE_USE_CPU=true, under which Accelerate "
        "uses DDP and not FSDP, or else check that torch sees the GPUs"
    )
