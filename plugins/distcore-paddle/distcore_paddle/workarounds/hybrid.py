"""What collective training needs and fleet has no public way to do. Written for Paddle 3.0 to 3.3.

Each private name is looked up before it is set, so that a release without it fails here and not silently.
"""

from __future__ import annotations

import copy
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.base import topology

import distcore


def _replace(owner: Any, name: str, value: Any) -> None:
    if not hasattr(owner, name):
        raise distcore.PluginError(f"Paddle {paddle.__version__} has no {name}, which distcore sets; use 3.0 to 3.3")
    setattr(owner, name, value)


def init(native: Any, is_on_cpu: bool) -> None:
    strategy = copy.deepcopy(native)
    if is_on_cpu:
        # PipelineLayer reads a device's number, which a CPU build never sets, and gloo has only plain send and recv.
        paddle.distributed.ParallelEnv._device_id = 0
        strategy.hybrid_configs = {"pp_configs": {"use_batch_p2p_comm": False}}
        strategy.pipeline_configs = {"enable_partial_send_recv": False}
    # Otherwise fleet keeps the groups of an earlier init(), whatever degrees it is given now.
    _replace(topology, "_HYBRID_PARALLEL_GROUP", None)
    fleet.init(is_collective=True, strategy=strategy)


def set_clipping(optimizer: Any, norm: float) -> None:
    """An optimizer takes its clipping only when it is made."""
    groups = [group for group in optimizer._param_groups or () if isinstance(group, dict)]
    for own in (optimizer._grad_clip, *(group.get("grad_clip") for group in groups)):
        if own is not None and not (isinstance(own, paddle.nn.ClipGradByGlobalNorm) and own.clip_norm == norm):
            message = f"gradient_clipping is {norm}, but the optimizer has a grad_clip of its own"
            finding = distcore.Finding.error("conflicting-keys", "gradient_clipping", message, "remove one of them")
            raise distcore.ConfigError(finding)
    clip = paddle.nn.ClipGradByGlobalNorm(norm)
    if len(groups) > 1:
        message = "Paddle clips each group of parameters by itself, so there is no global norm"
        hint = "give the optimizer one list of parameters, or remove gradient_clipping and give it a grad_clip"
        raise distcore.ConfigError(distcore.Finding.error("unsupported-model", "gradient_clipping", message, hint))
    _replace(optimizer, "_grad_clip", clip)
    for group in groups:
        group["grad_clip"] = clip
