"""Every use of MindSpore's private API, each for something that 2.10 has no public call for.

On a version that lacks the private name, what only reads or tidies falls back to what the public API allows. What
changes a setting raises.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import mindspore
from mindspore.common.generator import default_generator

import distcore

VERSION = tuple(int(part) for part in mindspore.__version__.split(".")[:2])
_ABSENT = (ImportError, AttributeError)
_INHERITED = object()
#: A function of the same name hides this module.
_seeds = importlib.import_module("mindspore.common.seed")


def parallel_optimizer_config() -> dict[str, Any]:
    """The context's ``parallel_optimizer_config``, which the public API cannot read; empty as a fallback."""
    try:
        from mindspore.parallel._auto_parallel_context import auto_parallel_context

        context = auto_parallel_context()
        if context._context_handle.get_zero3():
            level = 3
        elif context.get_grad_accumulation_shard():
            level = 2
        else:
            level = 1
        threshold = context.get_parallel_optimizer_threshold()
    except _ABSENT:
        return {}
    config: dict[str, Any] = {"optimizer_level": f"level{level}"}
    if threshold >= 0:
        config["parallel_optimizer_threshold"] = threshold
    return config


def has_started_runtime() -> bool:
    """Whether a device has been initialised, or the process has joined a cluster."""
    with contextlib.suppress(*_ABSENT):
        from mindspore._c_expression import DeviceContextManager

        context = DeviceContextManager.get_instance().get_device_context(mindspore.get_context("device_target"))
        if context is not None and context.initialized():
            return True
    return bool(mindspore.communication.GlobalComm.INITED)


def is_jitted(function: object) -> bool:
    """Whether ``mindspore.jit`` has wrapped it already."""
    return hasattr(function, "__wrapped_by_jit__")


@contextlib.contextmanager
def pynative_mode() -> Iterator[None]:
    """Leave graph mode for a while. MindSpore keeps a record of every switch, which would grow with each step."""
    mindspore.set_context(mode=mindspore.PYNATIVE_MODE)
    try:
        yield
    finally:
        mindspore.set_context(mode=mindspore.GRAPH_MODE)
        with contextlib.suppress(*_ABSENT):
            del mindspore.context._context()._context_switches.context_stack[-2:]


def set_default_device(index: int) -> None:
    """Do what DEVICE_ID does at import. Unlike ``set_device``, it leaves the script free to choose another."""
    try:
        from mindspore._c_expression import MSContext, ms_ctx_param

        MSContext.get_instance().set_param(ms_ctx_param.device_id, index)
    except _ABSENT as error:
        raise distcore.PluginError(
            f"distcore cannot give a forked rank its device in MindSpore {mindspore.__version__} ({error}); "
            "run without --preload"
        ) from error


def operator_seeds() -> tuple[int | None, dict[Any, int]]:
    """What ``set_seed`` was given, and a copy of the counter from which each kind of operator takes its next seed."""
    require(_seeds, "_KERNEL_SEED")
    return mindspore.get_seed(), dict(_seeds._KERNEL_SEED)


def set_operator_seeds(seed: int | None, counters: dict[Any, int]) -> None:
    require(_seeds, "_GLOBAL_SEED")
    vars(_seeds).update(_GLOBAL_SEED=seed, _KERNEL_SEED=dict(counters))


def advance_default_generator() -> list[int]:
    """The default generator's seed and offset, as ``mint``'s operators take them. It then moves on."""
    seed, offset = default_generator._step(mindspore.Tensor(1, mindspore.int64))
    return [seed.item(), offset.item()]


def gradient_node(tensor: mindspore.Tensor) -> Any:
    """The node that computes the tensor's gradient, inside ``mindspore.grad``; otherwise None."""
    return tensor._grad_node


def node_number(node: Any) -> int:
    return int(node._unique_id())


def has_float_result(node: Any) -> bool:
    return any("Float" in str(result.dtype) for result in node._input_metadata)


class Patches:
    """Replacements for attributes of MindSpore's classes and modules, which hold only inside ``applied``."""

    def __init__(self) -> None:
        self._patches: list[tuple[object, str, object]] = []

    def add(self, owner: object, name: str, replace: Callable[[Any], object]) -> None:
        """``replace`` makes the new value from MindSpore's own."""
        require(owner, name)
        self._patches.append((owner, name, replace(getattr(owner, name))))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        earlier = [vars(owner).get(name, _INHERITED) for owner, name, _ in self._patches]
        for owner, name, value in self._patches:
            setattr(owner, name, value)
        try:
            yield
        finally:
            for (owner, name, _), value in zip(self._patches, earlier, strict=True):
                if value is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, value)


def require(owner: object, name: str) -> None:
    if not hasattr(owner, name):
        raise distcore.PluginError(f"MindSpore {mindspore.__version__} has no {name}, which distcore needs; use 2.10")
