"""The process group's life, as argv asks."""

import json
import os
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


def listeners():
    import psutil

    with strategy:
        return sorted({each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"})


def stop():
    """Only the last rank gets the signal."""
    import signal

    calls = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        with distcore.get_strategy("torch", {}) as each:
            for call in range(5):
                if call == 2 and rank == each.plan.world_size - 1:
                    signal.raise_signal(number)
                if each.should_stop():
                    calls.append(call)
                    break
    return calls


strategy = distcore.get_strategy("torch", {})
rank = strategy.environment.global_rank
results = {name: globals()[name]() for name in sys.argv[2:]}
with open(os.path.join(sys.argv[1], f"{rank}.json"), "w") as file:
    json.dump(results, file)
