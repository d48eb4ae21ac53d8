"""torchrun's own flags, so that a command line written for it works unchanged."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import click

from distcore.launch.flags import seconds

#: The flags that only torchrun implements. Any of them hands the job to torchrun.
HANDOVER_FLAGS = ("rdzv_backend", "rdzv_endpoint", "rdzv_conf", "numa_binding")
_SHARED_FLAGS = ("tee", "redirects", "local_ranks_filter", "role", "local_addr", "monitor_interval")


def _streams(text: str) -> str:
    if not re.fullmatch(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", text):
        raise click.BadParameter(
            "expected 1 (stdout), 2 (stderr), 3 (both) or 0, or a value for each local rank, as in 0:1,1:3"
        )
    return text


def _local_ranks(text: str) -> str:
    if not re.fullmatch(r"(\d+(,\d+)*)?", text):
        raise ValueError("expected local ranks, as in 0,1")
    return text


TORCHRUN_OPTIONS: list[click.Option] = [
    click.Option(
        ["-r", "--redirects"],
        type=_streams,
        metavar="STREAMS",
        help="Send stdout (1), stderr (2) or both (3) only to the log files; 0:1,1:3 sets it by local rank.",
    ),
    click.Option(["-t", "--tee"], type=_streams, metavar="STREAMS", help="Both show and log these streams."),
    click.Option(
        ["--local-ranks-filter"], type=_local_ranks, metavar="N[,N]", help="Show only these local ranks' output."
    ),
    click.Option(["--role"], metavar="NAME", help="The workers' ROLE_NAME."),
    click.Option(["--local-addr"], metavar="HOST", help="The address at which the other nodes reach this one."),
    click.Option(
        ["--monitor-interval"], type=seconds, metavar="S", help="Accepted for torchrun's sake; exits are seen at once."
    ),
    *(
        click.Option([f"--{name.replace('_', '-')}"], metavar="TEXT", help="Hands the job to torchrun.")
        for name in HANDOVER_FLAGS
    ),
]


class OutputFlags(NamedTuple):
    """torchrun's flags that choose which output is shown."""

    redirects: str | None
    tee: str | None
    local_ranks_filter: str | None

    @property
    def needs_log_files(self) -> bool:
        return any(value not in (None, "0") for value in (self.redirects, self.tee)) or bool(self.local_ranks_filter)

    def hidden_streams(self, local_rank: int) -> list[int]:
        """The file descriptors whose output is not shown. Each is also its own bit in a flag's value."""
        if self.local_ranks_filter and local_rank not in map(int, self.local_ranks_filter.split(",")):
            return [1, 2]
        hidden = _value_for(self.redirects, local_rank) & ~_value_for(self.tee, local_rank)
        return [fd for fd in (1, 2) if hidden & fd]


def _value_for(text: str | None, local_rank: int) -> int:
    if not text or ":" not in text:
        return int(text or 0)
    return {int(pair[:-2]): int(pair[-1]) for pair in text.split(",")}.get(local_rank, 0)


def torchrun_arguments(flags: Mapping[str, Any], nodes: str | int | None, workers: str | int | None) -> list[str]:
    """Pass on only the flags that were set, so that torchrun reads the rest from its own variables."""
    values = {
        "nnodes": nodes,
        "nproc-per-node": workers,
        "node-rank": flags["node_rank"],
        "master-addr": flags["main_address"],
        "master-port": flags["main_port"],
        "rdzv-id": flags["job_id"],
        "max-restarts": flags["max_restarts"] or None,
        "log-dir": flags["log_dir"] if flags["tee"] or flags["redirects"] else None,
        **{name.replace("_", "-"): flags[name] for name in (*HANDOVER_FLAGS, *_SHARED_FLAGS)},
    }
    given = [f"--{name}={value}" for name, value in values.items() if value is not None]
    return [*given, "--standalone"] if flags["standalone"] else given
