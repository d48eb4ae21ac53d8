"""The other nodes of a running job. The main node passes on what each one says."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from distcore.launch.loop import Loop
from distcore.launch.model import Failure
from distcore.launch.nodes.link import Link


class Peers:
    def __init__(self, loop: Loop, links: Sequence[Link]) -> None:
        self._loop, self.links = loop, list(links)
        self._is_main = all(link.node != 0 for link in links)
        self._working: set[Link | None] = {None, *links}
        #: Whether every worker of every node has exited 0.
        self.all_done = False

    def listen(self, on_event: Callable[[str, str], object], on_failure: Callable[[Failure], None]) -> None:
        self._on_event, self._on_failure = on_event, on_failure
        for link in self.links:
            self._loop.watch(link.socket.fileno(), functools.partial(self._read, link))
            self._deliver(link)

    def tell(self, event: str, name: str) -> None:
        self._send({"event": event, "name": name})

    def tell_failure(self, failure: Failure) -> None:
        self._send({"event": "failed", "failure": asdict(failure)})

    def tell_done(self, link: Link | None = None) -> None:
        """The workers of this node, or of that link's, have all exited 0."""
        self._working.discard(link)
        if not self._is_main:
            self._send({"event": "done"})
        elif not self._working:
            self.all_done = True
            self._send({"event": "all done"})

    def hang_up(self) -> None:
        for link in list(self.links):
            self._close(link)

    def _close(self, link: Link) -> None:
        self._loop.unwatch(link.socket.fileno())
        self.links.remove(link)
        link.socket.close()

    def _send(self, message: dict[str, Any], but: Link | None = None) -> None:
        for link in self.links:
            if link is not but:
                link.send(**message)

    def _read(self, link: Link) -> None:
        if link.receive():
            return self._deliver(link)
        self._close(link)
        if not self.all_done:
            reason = "was lost: its launcher was killed, or the network failed"
            self._fail(Failure(name=f"node {link.node}", host=link.host, code=1, reason=reason), link)

    def _deliver(self, link: Link) -> None:
        while link.inbox:
            message = link.inbox.pop(0)
            event = message.get("event")
            if event == "done":
                self.tell_done(link)
            elif event == "all done":
                self.all_done = True
            elif event == "failed":
                self._fail(_failure(message.get("failure"), link), link)
            else:
                self._send(message, but=link)
                self._on_event(str(event), str(message.get("name")))

    def _fail(self, failure: Failure, source: Link) -> None:
        self._send({"event": "failed", "failure": asdict(failure)}, but=source)
        self._on_failure(failure)


def _failure(fields: Any, link: Link) -> Failure:
    try:
        text = {name: str(fields[name]) for name in ("name", "host", "reason", "stderr")}
        return Failure(code=int(fields["code"]) % 256 or 1, **text)
    except (KeyError, TypeError, ValueError, OverflowError):
        return Failure(name=f"node {link.node}", host=link.host, code=1, reason="failed")
