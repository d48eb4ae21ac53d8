"""Restart on every node together. Each node reports when its processes have ended, and the main node decides."""

from __future__ import annotations

import os
from collections.abc import Callable

from distcore.cluster.network import reserve_port
from distcore.launch.connection import Connection, Message
from distcore.launch.loop import Loop
from distcore.launch.model import Attempt, NodeJob
from distcore.launch.nodes.peers import Peers


class Restarts:
    """This node's side of the decision to restart."""

    def __init__(self, loop: Loop, peers: Peers, job: NodeJob) -> None:
        self._loop = loop
        self._peers = peers
        self._job = job
        self._reservations: list[int] = []
        #: For each node that is ready, its new spare ports and the furthest step of its ranks.
        self._ready: dict[int, tuple[list[int], int]] = {}
        self._decision: Attempt | str | None = None
        peers.handlers |= {"ready": self._on_ready, "restart": self._on_decision, "give up": self._on_decision}

    def decide(
        self,
        failed: Attempt,
        step: int,
        reason_to_give_up: Callable[[int], str | None],
        is_cancelled: Callable[[], bool],
    ) -> Attempt | str:
        """Return the next attempt, or why there is none. ``reason_to_give_up`` is given the job's furthest step."""
        peers = self._peers
        settings = self._job.settings
        main_port, *spare_ports = self._reserve_ports(1 + len(failed.spare_ports[self._job.node_rank]))
        if peers.is_main:
            self._ready[0] = (spare_ports, step)
        else:
            peers.send({"event": "ready", "ports": spare_ports, "step": step})

        def is_settled() -> bool:
            has_answer = len(self._ready) == len(failed.spare_ports) or self._decision is not None
            return has_answer or peers.departed is not None or is_cancelled()

        self._loop.run_until(is_settled, settings.grace.usual + max(settings.join_timeout, 30))
        decision = self._decision
        self._decision = None
        ready = self._ready
        self._ready = {}
        if decision is not None and not is_cancelled():
            return decision
        if is_cancelled():
            reason = "the job was told to stop"
        elif peers.departed:
            reason = f"{peers.departed} has gone, and replacing a node is the cluster's job"
        elif len(ready) < len(failed.spare_ports):
            reason = "another node did not end its processes in time"
        else:
            reason = reason_to_give_up(max(step for _, step in ready.values())) or ""
        if reason:
            if peers.is_main:
                peers.send({"event": "give up", "reason": reason})
            return reason
        ports = [ready[node][0] for node in sorted(ready)]
        attempt = Attempt(number=failed.number + 1, main_port=main_port, spare_ports=ports)
        peers.send({"event": "restart", "attempt": attempt._asdict()})
        return attempt

    def _reserve_ports(self, count: int) -> list[int]:
        """The last attempt's ports are released only afterwards, so that none of them is chosen again."""
        reserved = [reserve_port() for _ in range(count)]
        for fd in self._reservations:
            os.close(fd)
        self._reservations = [fd for _, fd in reserved]
        return [port for port, _ in reserved]

    def _on_ready(self, message: Message, source: Connection) -> None:
        self._ready[source.node] = ([int(port) for port in message["ports"]], int(message["step"]))

    def _on_decision(self, message: Message, source: Connection) -> None:
        self._decision = Attempt(**message["attempt"]) if message["event"] == "restart" else str(message["reason"])
        self._peers.pause()
