"""The hops in sequence, and the time, of the exchange in each step, beside gloo's all-reduce.

Each message carries the length of the longest chain of messages before it, so the hops are counted, not derived. On a
machine with fewer cores than ranks, the times show only the total work.
"""

from __future__ import annotations

import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from measure import DISTCORE, print_table

import distcore
from distcore_torch.strategy.exchange import Exchange

SIZES = (2, 8, 32)
ROUNDS = 30
#: A hop between two nodes over TCP, in seconds.
HOP = 100e-6


def count_hops(strategy: distcore.Strategy) -> int:
    send = Exchange._send

    def send_one_deeper(exchange: Exchange, depth: torch.Tensor, rank: int) -> dist.Work:
        return send(exchange, depth + 1, rank)

    with mock.patch.object(Exchange, "_send", send_one_deeper):
        depth = strategy.all_reduce(0.0, "max")
    return int(strategy.all_reduce(depth, "max"))


def milliseconds(action: Callable[[], object]) -> str:
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    return f"{statistics.median(seconds) * 1000:.2f} ms"


def measure() -> None:
    numbers = [1.0] * 300
    with distcore.get_strategy("torch", {}) as strategy:
        hops = count_hops(strategy)
        ours = milliseconds(lambda: strategy.sum_over_ranks(numbers))
        ring = milliseconds(lambda: dist.all_reduce(torch.tensor(numbers, dtype=torch.float64)))
        if strategy.is_main:
            print("result", hops, ours, ring, sep=";")


def main() -> None:
    rows = []
    for ranks in SIZES:
        command = [DISTCORE, "run", "-n", str(ranks), "--preload", "torch", __file__]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=600).stdout
        hops, ours, ring = output.partition("result;")[2].strip().split(";")
        assert int(hops) == 2 * math.log2(ranks)
        rows.append([str(ranks), hops, ours, str(2 * (ranks - 1)), ring])
    for ranks in (1024, 16384):
        hops_by_arithmetic = (2 * int(math.log2(ranks)), 2 * (ranks - 1))
        cells = [cell for hops in hops_by_arithmetic for cell in (str(hops), f"{hops * HOP * 1000:,.1f} ms")]
        rows.append([f"{ranks}, at {HOP * 1e6:.0f} us a hop", *cells])
    print_table(["Ranks", "Hops", "Time", "Hops of gloo's ring", "Its time"], rows)


if __name__ == "__main__":
    sys.exit(measure() if "RANK" in os.environ else main())
