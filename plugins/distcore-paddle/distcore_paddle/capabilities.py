"""What the installed build of Paddle can do. Wheels of one version differ, so each ability is probed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import distcore
from distcore_paddle.workarounds import has_gpubox

if TYPE_CHECKING:
    from distcore_paddle.options import PaddlePlan

_SERVER_BUILD = (
    "install paddlepaddle 3.0.0 with protobuf<7; from distcore's checkout: pip install './plugins/distcore-paddle[ps]'"
)
_GPU_BUILD = "run on GPUs, with the paddlepaddle-gpu build"


def count_devices(kind: str) -> int:
    import paddle

    if kind == "gpu":
        is_built = paddle.is_compiled_with_cuda()
        return int(paddle.device.cuda.device_count()) if is_built else 0
    if kind == "xpu":
        return int(paddle.device.xpu.device_count()) if paddle.is_compiled_with_xpu() else 0
    return sum(device.startswith(f"{kind}:") for device in paddle.device.get_available_custom_device() or ())


def choose_device(accelerator: str, index: int | None, launcher_selects_device: bool) -> str:
    """Paddle's name for this process's device, such as ``cpu`` or ``gpu:1``.

    ``launcher_selects_device`` is true for a launcher that sets ``FLAGS_selected_gpus``, as Paddle's own does.
    """
    kinds = ("gpu", "xpu", "npu") if accelerator == "auto" else (accelerator,)
    kind = next((kind for kind in kinds if kind != "cpu" and count_devices(kind)), accelerator)
    if kind in ("auto", "cpu"):
        return "cpu"
    selected = os.environ.get(f"FLAGS_selected_{kind}s", "").partition(",")[0]
    if launcher_selects_device and selected.isdecimal():
        index = int(selected)
    if index is None:
        raise distcore.LaunchError("the local rank is unknown, so no device can be chosen; set LOCAL_RANK")
    count = count_devices(kind)
    if index >= count:
        fix = "start fewer processes on each node" if count else f"install Paddle's build for {kind}"
        raise distcore.LaunchError(
            f"this process needs {kind} device {index}, but Paddle sees {count}; "
            f"{fix}, or set resources.accelerator to cpu"
        )
    return f"{kind}:{index}"


def require_working_protobuf() -> None:
    """Raise if this Paddle cannot work with the installed protobuf.

    Paddle before 3.3 reads a field that protobuf 7 removed, and reports that as a misspelt attribute.
    """
    from paddle.distributed import fleet

    try:
        fleet.DistributedStrategy().a_sync_configs  # noqa: B018
    except AttributeError as error:
        message = f"this Paddle does not work with the installed protobuf ({error}); run: pip install 'protobuf<7'"
        raise distcore.PluginError(message) from None


def missing_for_servers(mode: str) -> Iterator[distcore.Finding]:
    import paddle
    from paddle.base import core

    # is_compiled_with_brpc() is true on builds that have no server at all.
    operators = set(core.get_all_op_names())
    build = f"this build of Paddle {paddle.__version__}"
    if mode == "gpubox":
        if not has_gpubox():
            hint = "use a GPU build of Paddle compiled with -DWITH_PSCORE=ON -DWITH_HETERPS=ON, or the strategy async"
            yield distcore.Finding.error("unsupported-build", "strategy", f"{build} cannot run gpubox", hint)
    elif not (hasattr(core, "DistFleetWrapper") and "distributed_lookup_table" in operators):
        message = f"{build} has no parameter server, which {mode} needs"
        yield distcore.Finding.error("unsupported-build", "strategy", message, _SERVER_BUILD)
    elif mode == "heter" and not (
        hasattr(core, "HeterClient") and {"heter_listen_and_serv", "send_and_recv"} <= operators
    ):
        yield distcore.Finding.error("unsupported-build", "strategy", f"{build} has no heter trainer", _SERVER_BUILD)


def missing_on_cpu(plan: PaddlePlan) -> Iterator[distcore.Finding]:
    parallel = plan.parallel
    needs = (
        ("parallel.model_parallel", parallel.model_parallel > 1, "tensor parallelism"),
        ("parallel.context_parallel", parallel.context_parallel > 1, "context parallelism"),
        ("parallel.zero_stage", parallel.zero_stage > 1 and parallel.shard_size != 1, "sharding beyond zero_stage 1"),
        ("precision", plan.precision != "fp32", f"mixed precision ({plan.precision})"),
    )
    for key, is_asked, what in needs:
        if is_asked:
            message = f"Paddle cannot run {what} on a CPU"
            fix = "use the strategy ddp, or collective with zero_stage 1" if "zero_stage" in key else f"remove {key}"
            yield distcore.Finding.error("unsupported-build", key, message, f"{_GPU_BUILD}, or {fix}")
