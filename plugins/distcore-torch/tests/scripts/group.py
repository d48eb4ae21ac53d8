"""Run the cases about the process group that argv names."""

import json
import os
import re
import sys

import torch.distributed as dist

import distcore


def twice():
    seen = []
    for _ in range(2):
        with strategy:
            strategy.setup()
            seen.append([strategy.all_gather(rank), strategy.all_reduce(rank + 0.5, "max"), strategy.native.size()])
        seen.append(dist.is_initialized())
    return seen


def inside_the_scripts_own_group():
    dist.init_process_group("gloo")
    with strategy:
        ranks = strategy.all_gather(rank)
    is_left = dist.is_initialized()
    dist.barrier()
    return [ranks, is_left]


def nested():
    """Return the number of groups that have been made after each of three equal strategies inside one job."""
    counts = []
    with strategy:
        for _ in range(3):
            with distcore.get_strategy("torch", {"parallel": {"model_parallel": 2}}) as inner:
                inner.native.get_group("model").barrier().wait()
            counts.append(dist.get_pg_count())
    return [count - counts[0] for count in counts]


def listeners():
    import psutil

    with strategy:
        return sorted({port.laddr.ip for port in psutil.Process().net_connections() if port.status == "LISTEN"})


def timeouts():
    """Rank 1 never enters the collectives, so each group's timeout is what ends rank 0's wait."""
    import time

    import torch

    config = {"collective_timeout": 7, "parallel": {"model_parallel": 2}}
    with distcore.get_strategy("torch", config) as inner:
        groups = [dist.group.WORLD, *inner.native.get_all_groups(), inner.native.get_group("data")]
        seconds = {group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups}
        inner.barrier()
        deadline = time.monotonic() + 60
        if rank == 0:
            try:
                dist.all_reduce(torch.ones(1), group=inner.native.get_group("model"))
            except RuntimeError as error:
                seconds.add(float(re.search(r"Timed out waiting (\d+)ms", str(error))[1]) / 1000)
                open(os.path.join(sys.argv[1], "timed out"), "w").close()
        while not os.path.exists(os.path.join(sys.argv[1], "timed out")):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    return sorted(seconds)


def never_torn_down():
    import atexit

    atexit.register(lambda: print("initialised at exit:", dist.is_initialized()))
    strategy.setup()


def stop():
    """Only the last rank gets the signal."""
    import signal

    calls = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        with distcore.get_strategy("torch", {}) as inner:
            for call in range(5):
                if call == 2 and rank == inner.plan.world_size - 1:
                    signal.raise_signal(number)
                if inner.should_stop():
                    calls.append(call)
                    break
    return calls


strategy = distcore.get_strategy("torch", {})
rank = strategy.environment.global_rank
results = {name: globals()[name]() for name in sys.argv[2:]}
with open(os.path.join(sys.argv[1], f"{rank}.json"), "w") as file:
    json.dump(results, file)
