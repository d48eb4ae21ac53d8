"""The process's device and execution mode."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import mindspore
import numpy

import distcore
from distcore_mindspore.options import MindSporeOptions
from distcore_mindspore.rules import TARGETS, runtime_limits
from distcore_mindspore.runtime import internals

_MODES = {"graph": mindspore.GRAPH_MODE, "pynative": mindspore.PYNATIVE_MODE}


def is_graph_mode() -> bool:
    return bool(mindspore.get_context("mode") == mindspore.GRAPH_MODE)


def limits(plan: distcore.Plan[MindSporeOptions]) -> Iterator[distcore.Finding]:
    """What prevents this process, with its device and mode, from running the plan."""
    current = "graph" if is_graph_mode() else "pynative"
    yield from runtime_limits(plan, _target(plan), plan.options.mode or current)
    if not numpy.__version__.startswith("1.") and internals.VERSION <= (2, 10):
        message = (
            f"MindSpore {mindspore.__version__} is built for NumPy 1. With NumPy {numpy.__version__} its workers "
            "may never tell the scheduler that they have finished, which fails a job that trained well"
        )
        yield distcore.Finding.warning("incompatible-numpy", "", message, "pip install 'numpy<2'")


def select(plan: distcore.Plan[MindSporeOptions], environment: distcore.ClusterEnvironment) -> None:
    """Choose the device. MindSpore reads DEVICE_ID at import, which may be before the variable is set."""
    target = _target(plan)
    index = environment.device_index
    if target == "CPU" or not environment.creates_processes_externally:
        index = None
    if target == mindspore.get_context("device_target") and index in (None, mindspore.get_context("device_id")):
        return
    try:
        mindspore.set_device(target, index)
    except (RuntimeError, ValueError) as error:
        message = f"MindSpore cannot use {target} device {index or 0}: {str(error).strip().splitlines()[0]}"
        hint = "install a MindSpore build for that device, and call setup() before anything is computed"
        finding = distcore.Finding.error("unsupported-device", "resources.accelerator", message, hint)
        raise distcore.ConfigError(finding) from error


@contextmanager
def execution_mode(name: str | None) -> Iterator[None]:
    before = mindspore.get_context("mode")
    if name is None or _MODES[name] == before:
        yield
        return
    mindspore.set_context(mode=_MODES[name])
    try:
        yield
    finally:
        mindspore.set_context(mode=before)


def fork_hazards() -> list[distcore.Finding]:
    if not internals.has_started_runtime():
        return []
    message = "a preloaded module has computed with MindSpore, whose threads and devices do not survive a fork"
    return [distcore.Finding.error("unsafe-preload", "", message, "preload only modules that define things")]


def reset_after_fork() -> None:
    if os.environ.get("DEVICE_ID", "").isdecimal():
        internals.set_default_device(int(os.environ["DEVICE_ID"]))


def _target(plan: distcore.Plan[MindSporeOptions]) -> str:
    return TARGETS.get(plan.resources.accelerator) or str(mindspore.get_context("device_target"))
