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

import distcore
from distcore_lightning.config import settings
from distcore_lightning.environment import PROCS, LightningRank
from distcore_lightning.internals.strategies import script_launcher

_LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = 29500
#: The seconds that the other ranks get to end by themselves, once this one has left a Trainer with an exit code.
_GRACE = 5.0

Process = subprocess.Popen[bytes]


@dataclass
class _StartedRanks:
    parent: LightningRank
    children: list[Process]
    is_exiting_with_error: bool = False


# The children run the whole script, every later Trainer included, so a process starts them only once.
_started: _StartedRanks | None = None


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


def has_failed() -> bool:
    """Whether the script ended in an exception. It is meaningful only in an exit handler."""
    return hasattr(sys, "last_value")


def note_exception(exception: BaseException) -> None:
    """Remember a ``sys.exit()`` with an error code, which an exit handler cannot see."""
    if _started is not None:
        _started.is_exiting_with_error = isinstance(exception, SystemExit) and bool(exception.code)


def own_rank() -> LightningRank | None:
    """This process's rank if it has started ranks or is one of them, whatever its Strategy's environment says."""
    if _started is not None:
        return _started.parent
    return LightningRank.detect(os.environ) if PROCS in os.environ else None


def processes() -> list[Process]:
    return _started.children if _started else []


def first_rank(plan: distcore.Plan, environment: distcore.ClusterEnvironment, procs: int, nodes: int) -> LightningRank:
    """The rank that this process will be once it has started the other ranks of its node."""
    node_rank = 0
    address = _LOOPBACK
    port = environment.main_port if environment.sources.get("main_port") == "MASTER_PORT" else None
    arguments = f"-n {procs} {shlex.join(sys.argv)}"
    if nodes > 1:
        refusal = environment.launch_refusal()
        if refusal:
            raise distcore.LaunchError(refusal)
        is_allocated = environment.num_nodes == nodes
        number = settings.node_rank(environment, nodes)
        if (
            number is None
            or not environment.main_address
            or not (is_allocated or "main_address" in environment.sources)
        ):
            raise distcore.LaunchError(
                f"the job has {nodes} nodes, and nothing says which of them this is; on each node, set NODE_RANK "
                f"and MASTER_ADDR, or use: distcore run --nodes {nodes} {arguments}"
            )
        node_rank = number
        address = environment.main_address
        port = environment.main_port or _DEFAULT_PORT
    elif procs > 1 and (environment.num_nodes or 1) > 1 and not plan.is_set("resources.nodes"):
        raise distcore.LaunchError(
            f"{environment.name} gives this job {environment.num_nodes} nodes, but each would train alone; set "
            f"resources.nodes to {environment.num_nodes} (or to 1 if that is intended), or on each node use: "
            f"distcore run {arguments}"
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
        job_id=environment.job_id,
        restart_count=environment.restart_count,
        network_interface=environment.network_interface if nodes > 1 else None,
        sources={"node_rank": "NODE_RANK"},
    )


def forked_rank(first: LightningRank) -> LightningRank:
    """The rank of a process that Lightning has forked, in which it sets only LOCAL_RANK."""
    local_rank = int(os.environ["LOCAL_RANK"])
    rank = (first.global_rank or 0) + local_rank
    return replace(first, global_rank=rank, role_rank=rank, local_rank=local_rank, device_index=local_rank)


def start(first: LightningRank, fabric: str, exit_timeout: float) -> None:
    """Run this script once more for each further rank on this node."""
    global _started
    if (first.local_world_size or 1) > 1 and (is_interactive() or sys.argv[0] in ("", "-", "-c")):
        raise distcore.LaunchError(
            "Lightning starts ranks by running the script again, and this process has no script file; "
            "use the preset ddp_notebook, or put the code in a file"
        )
    os.environ.update(first.variables())
    # The children inherit this process's variables, and Lightning starts them only while LOCAL_RANK is unset.
    for name in ("RANK", "LOCAL_RANK", "DISTCORE_ENVIRONMENT"):
        os.environ.pop(name, None)
    environment = importlib.import_module(f"{fabric}.plugins.environments").LightningEnvironment()
    launcher = script_launcher(fabric, environment, first.local_world_size or 1, first.num_nodes or 1)
    launcher.launch(lambda: None)
    _started = _StartedRanks(first, launcher.procs)
    atexit.register(_wait_for_children, _started, os.getpid(), exit_timeout)


def _wait_for_children(started: _StartedRanks, parent: int, exit_timeout: float) -> None:
    """Wait for the children, and fail if one does. Lightning does not wait, so a late failure would go unnoticed."""
    import torch.distributed as dist

    if os.getpid() != parent:
        return
    children = started.children
    if has_failed():
        for child in children:
            child.kill()
        return
    if dist.is_initialized():
        dist.destroy_process_group()  # this frees ranks that wait in a collective, unless something holds the group
    deadline = time.monotonic() + (_GRACE if started.is_exiting_with_error else exit_timeout)
    for child in children:
        try:
            code = child.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            if started.is_exiting_with_error:
                child.kill()
                child.wait(_GRACE)
            continue
        if code:
            for sibling in children:
                sibling.kill()
            sys.stdout.flush()
            print(f"distcore: a rank that Lightning started ended with code {code}", file=sys.stderr, flush=True)
            os._exit(code if code > 0 else 128 - code)
