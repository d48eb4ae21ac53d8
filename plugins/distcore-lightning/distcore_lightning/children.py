"""Have Lightning start this node's other ranks, when no launcher has."""

from __future__ import annotations

import atexit
import importlib
import os
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from typing import Any

import distcore
from distcore_lightning import internals, settings
from distcore_lightning.environment import PROCS, LightningRank

_LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = 29500


@dataclass(frozen=True)
class _Family:
    parent: LightningRank
    children: list[subprocess.Popen[bytes]]


# The children run the whole script, every later Trainer included, so a process starts them once in its life.
_family: _Family | None = None


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


def has_failed() -> bool:
    """At exit: whether the script ended in an exception."""
    return hasattr(sys, "last_value")


def own_rank() -> LightningRank | None:
    """This process, if it has started ranks or is one of them, whatever its Strategy was told about where it is."""
    if _family is not None:
        return _family.parent
    return LightningRank.detect(os.environ) if PROCS in os.environ else None


def started() -> list[Any]:
    return _family.children if _family else []


def first_rank(plan: distcore.Plan, place: distcore.ClusterEnvironment, procs: int, nodes: int) -> LightningRank:
    """What a process at ``place`` will be once it has started the other ranks of its node."""
    node_rank, address = 0, _LOOPBACK
    port = place.main_port if place.sources.get("main_port") == "MASTER_PORT" else None
    arguments = f"-n {procs} {shlex.join(sys.argv)}"
    if nodes > 1:
        if refusal := place.launch_refusal():
            raise distcore.LaunchError(refusal)
        is_placed, number = place.num_nodes == nodes, settings.node_rank(place, nodes)
        if number is None or not place.main_address or not (is_placed or "main_address" in place.sources):
            raise distcore.LaunchError(
                f"the job has {nodes} nodes, and nothing here says where this one stands; on each node, set NODE_RANK "
                f"and MASTER_ADDR, or use: distcore run --nodes {nodes} {arguments}"
            )
        node_rank, address, port = number, place.main_address, place.main_port or _DEFAULT_PORT
    elif procs > 1 and (place.num_nodes or 1) > 1 and not plan.is_set("resources.nodes"):
        raise distcore.LaunchError(
            f"{place.name} gives this job {place.num_nodes} nodes, but each would train alone; set resources.nodes "
            f"to {place.num_nodes} (or to 1, to mean it), or on each node use: distcore run {arguments}"
        )
    return LightningRank(
        global_rank=node_rank * procs,
        world_size=nodes * procs,
        local_rank=0,
        local_world_size=procs,
        node_rank=node_rank,
        num_nodes=nodes,
        main_address=address,
        main_port=port or distcore.free_port(),
        job_id=place.job_id,
        restart_count=place.restart_count,
        network_interface=place.network_interface if nodes > 1 else None,
        sources={"node_rank": "NODE_RANK"},
    )


def forked_rank(first: LightningRank) -> LightningRank:
    """In a process that Lightning has forked, which it marks with LOCAL_RANK alone."""
    local_rank = int(os.environ["LOCAL_RANK"])
    rank = (first.global_rank or 0) + local_rank
    return replace(first, global_rank=rank, role_rank=rank, local_rank=local_rank, device_index=local_rank)


def start(first: LightningRank, fabric: str, patience: float) -> None:
    """Run this script once more for each further rank on this node."""
    global _family
    if (first.local_world_size or 1) > 1 and (is_interactive() or sys.argv[0] in ("", "-", "-c")):
        raise distcore.LaunchError(
            "Lightning starts ranks by running the script again, and this process has no script file; "
            "use the preset ddp_notebook, or put the code in a file"
        )
    os.environ.update(first.variables())
    # The children inherit all of ours. Lightning starts them only while LOCAL_RANK is unset.
    for name in ("RANK", "LOCAL_RANK", "DISTCORE_ENVIRONMENT"):
        os.environ.pop(name, None)
    own = importlib.import_module(f"{fabric}.plugins.environments").LightningEnvironment()
    launcher = internals.script_launcher(fabric, own, first.local_world_size or 1, first.num_nodes or 1)
    launcher.launch(lambda: None)
    _family = _Family(first, launcher.procs)
    atexit.register(_outlast, launcher.procs, os.getpid(), patience)


def _outlast(children: list[subprocess.Popen[bytes]], parent: int, patience: float) -> None:
    """Exit after the children, and as they did. Lightning leaves them behind, and a late failure goes unseen."""
    import torch.distributed as dist

    if os.getpid() != parent:
        return
    if has_failed():
        for child in children:
            child.kill()
        return
    if dist.is_initialized():
        dist.destroy_process_group()
    deadline = time.monotonic() + patience
    for child in children:
        try:
            code = child.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            continue
        if code:
            for sibling in children:
                sibling.kill()
            sys.stdout.flush()
            print(f"distcore: a rank that Lightning started ended with code {code}", file=sys.stderr, flush=True)
            os._exit(code if code > 0 else 128 - code)
