"""The script that StrategySuite runs on each rank: ``backend_job.py SCENARIO FOLDER ARGUMENT...``."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import json
import os
import runpy
import sys
import time
from pathlib import Path

import distcore

JOIN_TIMEOUT = 2


def collectives(strategy: distcore.Strategy, folder: Path) -> None:
    rank = strategy.environment.global_rank or 0
    before = dict(os.environ)
    with strategy:
        assert strategy.native is not None
        strategy.barrier()
        results = [strategy.all_gather({"rank": rank}), strategy.broadcast(f"from {rank}"), strategy.should_stop()]
        results += [strategy.all_reduce(rank + 1.5, op) for op in ("sum", "mean", "min", "max")]
    (folder / f"{rank}.json").write_text(json.dumps([*results, dict(os.environ) == before]))


def groups(strategy: distcore.Strategy, folder: Path, *axes: str) -> None:
    framework_group = runpy.run_path(str(folder / "framework_group.py"))["framework_group"]
    with strategy:
        rank = strategy.environment.global_rank
        result = {axis: [int(member) for member in framework_group(strategy, axis)] for axis in axes}
        report = {"groups": result, "data_rank": strategy.data_rank, "order": strategy.all_gather(rank)}
    (folder / f"{rank}.json").write_text(json.dumps(report))


def join_alone(strategy: distcore.Strategy, folder: Path, rank: str, patience: str) -> None:
    """Only ``rank`` tries to join. The launcher ends the other one afterwards."""
    if strategy.environment.global_rank != int(rank):
        time.sleep(300)
    for module in strategy.frameworks:  # a slow import must not count as waiting
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
            break
    os.environ["DISTCORE_JOIN_TIMEOUT"] = str(JOIN_TIMEOUT)
    _exit_if_stuck(folder, JOIN_TIMEOUT + float(patience))
    with strategy:
        strategy.barrier()
    (folder / "joined").touch()
    sys.exit(1)


def fail_alone(strategy: distcore.Strategy, folder: Path, rank: str, patience: str) -> None:
    """``rank`` raises while the other one is busy. The launcher ends the other one afterwards."""
    with strategy:
        strategy.barrier()
        if strategy.environment.global_rank != int(rank):
            time.sleep(300)
        _exit_if_stuck(folder, float(patience))
        raise RuntimeError("this rank fails on purpose")


def _exit_if_stuck(folder: Path, seconds: float) -> None:
    """The file ``stack`` shows that the scenario was reached, and has content only if this process then hung."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=os.open(folder / "stack", os.O_CREAT | os.O_WRONLY))


if __name__ == "__main__":
    globals()[sys.argv[1]](distcore.get_strategy(), Path(sys.argv[2]), *sys.argv[3:])
