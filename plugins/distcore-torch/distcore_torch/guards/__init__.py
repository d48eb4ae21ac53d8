"""What keeps the ranks in agreement, for the Engine, Lightning and DeepSpeed alike.

A guard takes a model and a strategy, and knows nothing of the loop that drives it. It identifies a parameter by its
index in ``model.parameters()``, which is the same on every rank.
"""

from typing import TYPE_CHECKING

import distcore

__all__ = [
    "ExpectedCalls",
    "FullySharded",
    "GradientLog",
    "UnsplitParameters",
    "UnusedParameters",
    "WholeOnUse",
    "average_gradients",
    "copy_from_main",
    "finish_pending_sums",
    "is_half",
    "replacing_parameters",
    "require_separate_memory",
    "set_timeout",
    "shard_module",
    "widen_thawed",
    "widen_weights",
]

if TYPE_CHECKING:
    from distcore_torch.guards.ddp import UnusedParameters
    from distcore_torch.guards.expected_calls import ExpectedCalls
    from distcore_torch.guards.fsdp import FullySharded
    from distcore_torch.guards.gradients import average_gradients, finish_pending_sums
    from distcore_torch.guards.memory import require_separate_memory
    from distcore_torch.guards.precision import is_half, widen_thawed, widen_weights
    from distcore_torch.guards.replacing import replacing_parameters, shard_module
    from distcore_torch.guards.unsplit import UnsplitParameters
    from distcore_torch.guards.usage import GradientLog
    from distcore_torch.guards.weights import copy_from_main
    from distcore_torch.guards.whole import WholeOnUse
    from distcore_torch.strategy.internals import set_timeout
else:
    __getattr__ = distcore.lazy_exports(
        "distcore_torch",
        ExpectedCalls="guards.expected_calls",
        FullySharded="guards.fsdp",
        GradientLog="guards.usage",
        UnsplitParameters="guards.unsplit",
        UnusedParameters="guards.ddp",
        WholeOnUse="guards.whole",
        average_gradients="guards.gradients",
        copy_from_main="guards.weights",
        finish_pending_sums="guards.gradients",
        is_half="guards.precision",
        replacing_parameters="guards.replacing",
        require_separate_memory="guards.memory",
        set_timeout="strategy.internals",
        shard_module="guards.replacing",
        widen_thawed="guards.precision",
        widen_weights="guards.precision",
    )
