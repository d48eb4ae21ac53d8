"""The strategy's own collectives on a number of ranks that is no power of two."""

import json
import resource
import sys
from pathlib import Path
from unittest import mock

import distcore
from distcore_torch.strategy.exchange import Exchange

MEBIBYTE = 2**20

resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
with distcore.get_strategy("torch", {}) as strategy:
    rank = strategy.environment.global_rank
    with mock.patch.object(Exchange, "_send", autospec=True, side_effect=Exchange._send) as sends:
        sums = strategy.sum_over_ranks([1, 2.0**rank, 0.1 * rank])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    received = strategy.broadcast(bytes(20 * MEBIBYTE) if rank == 3 else None, source=3)
    result = {
        "sums": sums,
        "sends": sends.call_count,
        "min": strategy.all_reduce(rank - 1.5, "min"),
        "max": strategy.all_reduce(rank - 1.5, "max"),
        "received_mebibytes": len(received) / MEBIBYTE,
        "grown_mebibytes": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024,
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    }
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(result))
