"""Watch the whole job's progress. Every node sends its ranks' statuses to the main node, which alone evaluates them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from distcore.launch.connection import Connection, Message
from distcore.launch.health import diagnosis
from distcore.launch.health.probe import RankReport, RankStatus, StackProbe, read_statuses
from distcore.launch.health.stragglers import Stragglers
from distcore.launch.loop import Loop
from distcore.launch.model import HANG_EXIT_CODE, Failure, Settings
from distcore.launch.nodes.peers import Peers
from distcore.launch.process.children import Children
from distcore.supervision.progress import Phase

_TICK = 0.5
#: How many statuses a second the main node is sent, at most.
_STATUS_RATE = 500
_NODE_ANSWER_TIMEOUT = 2.0
#: How many times longer than ``--hang-timeout`` the first step, compiling or an activity may take.
_SLOW_WORK_FACTOR = 10
#: Without ``--hang-timeout``, a stall is this many times the longest pause so far, and at least the seconds below.
_STALL_FACTOR = 10
#: The limit for slow work is under NCCL's own timeout of 600 s, which would blame a healthy rank.
_MIN_STALL = 30.0
_MIN_STALL_IN_SLOW_WORK = 480.0
_SECONDS_UNTIL_DEADLOCK_CHECK = 1.5


class Watchdog:
    """Notices a stall or a slow rank, and has it diagnosed."""

    def __init__(
        self,
        loop: Loop,
        peers: Peers,
        children: Children,
        settings: Settings,
        *,
        num_nodes: int,
        say: Callable[[str], None],
        fail: Callable[[Failure], None],
    ) -> None:
        self._loop = loop
        self._peers = peers
        self._children = children
        self._settings = settings
        self._say = say
        self._fail = fail
        self._interval = _TICK if peers.is_main else max(_TICK, num_nodes / _STATUS_RATE)
        self._started_at = time.monotonic()
        self._last_tick = self._started_at
        #: For each other node, its latest statuses and when they arrived.
        self._remote: dict[int, tuple[list[RankStatus], float]] = {}
        self._stragglers = Stragglers()
        self._probe: StackProbe | None = None
        self._request: _StackRequest | None = None
        self._is_stopped = False
        self._has_warned_of_silence = False
        self._has_warned_of_no_step = False
        self._has_seen_statuses = False
        self._is_inferred = False
        #: The longest pause that has ended, in training (False) and in slow work (True).
        self._longest_pause = {False: 0.0, True: 0.0}
        # The present pause: its length, its kind, whether it was diagnosed, and when to ask for stacks again.
        self._idle = 0.0
        self._is_slow_work = False
        self._was_diagnosed = False
        self._next_probe_at = 0.0
        self._next_diagnosis_at = 0.0
        self._recovered_stall_seconds = 0.0
        self._last_positions: object = None
        loop.after(self, self._interval, self._tick)

    @property
    def seconds_stalled(self) -> float:
        """The length of the stalls that were diagnosed and did not end the job."""
        return self._recovered_stall_seconds + (self._idle if self._was_diagnosed else 0)

    def stop(self) -> None:
        self._is_stopped = True
        self._loop.cancel(self, "stacks")
        if self._probe:
            self._probe.cancel()

    def on_message(self, message: Message, source: Connection) -> None:
        if self._is_stopped:
            return
        if message["event"] == "statuses":
            self._remote[source.node] = ([RankStatus(*row) for row in message["ranks"]], time.monotonic())
        elif message["event"] == "send stacks":
            reply = {"event": "stacks", "id": message["id"]}
            self._probe_local_ranks(message["may_wake"], lambda reports: self._peers.send(reply | {"ranks": reports}))
        elif message["event"] == "stacks" and self._request and message["id"] == self._request.id:
            self._add_reports(source.node, [RankReport(*row) for row in message["ranks"]])

    def _tick(self) -> None:
        self._loop.after(self, self._interval, self._tick)
        now = time.monotonic()
        if now - self._last_tick > self._interval + 3:  # the launcher itself was suspended, presumably with its ranks
            self._children.resumed_at = now
        self._last_tick = now
        statuses = read_statuses(self._children)
        if not self._peers.is_main:
            return self._peers.send({"event": "statuses", "ranks": statuses})
        idle_times = [status.idle for status in statuses]
        for remote, arrived_at in self._remote.values():
            statuses += remote
            idle_times += [status.idle + now - arrived_at for status in remote]
        self._has_seen_statuses |= bool(statuses)
        timeout = self._settings.hang_timeout
        if any(status.phase != Phase.LEFT for status in statuses):
            for message in self._stragglers.update(statuses)[:3]:
                self._say(f"warning: {message}")
            if self._request is None:
                self._check(statuses, min(idle_times))
        elif timeout and now - self._started_at > timeout * _SLOW_WORK_FACTOR:
            self.warn_if_nothing_was_watched()

    def warn_if_nothing_was_watched(self) -> None:
        """Say, once, that ``--hang-timeout`` has had no effect so far."""
        is_watching = self._has_seen_statuses or read_statuses(self._children)
        if self._settings.hang_timeout and not (is_watching or self._has_warned_of_silence):
            self._has_warned_of_silence = True
            self._say(
                "warning: --hang-timeout has had nothing to watch so far, since no rank has joined the others, taken "
                "a step or called heartbeat()"
            )

    def _check(self, all_statuses: Sequence[RankStatus], idle: float) -> None:
        if idle < self._idle:
            self._end_pause()
        statuses = [status for status in all_statuses if status.phase != Phase.LEFT]
        self._is_inferred = all(status.is_inferred for status in statuses)
        slow_work = _slow_work(statuses)
        if slow_work is None and self._is_inferred and len(statuses) < len(all_statuses):
            slow_work = "after other ranks had finished"  # such as an upload, which no teardown() came before
        self._idle = idle
        self._is_slow_work = slow_work is not None
        if self._was_diagnosed:
            return
        self._warn_if_no_step_is_seen(statuses)
        limit = self._limit(statuses)
        is_handling = [status.is_handling_exception for status in statuses]
        may_be_deadlocked = any(is_handling) and not all(is_handling)
        if limit is not None and idle >= limit:
            if idle >= self._next_diagnosis_at:
                self._request_stacks(lambda reports: self._diagnose(reports, limit, slow_work), will_end=True)
        elif may_be_deadlocked and idle >= max(self._next_probe_at, _SECONDS_UNTIL_DEADLOCK_CHECK):
            self._next_probe_at = idle + min(idle / 3, 10)
            self._request_stacks(self._end_if_deadlocked, will_end=False)

    def _warn_if_no_step_is_seen(self, statuses: Sequence[RankStatus]) -> None:
        """A script that has no optimizer never leaves its first step, and its user should know what that means."""
        timeout = self._settings.hang_timeout
        if not timeout or self._idle < timeout or not self._is_inferred or self._has_warned_of_no_step:
            return
        if all(status.is_starting for status in statuses):
            self._has_warned_of_no_step = True
            self._say(
                f"warning: no progress for {self._idle:.0f} s, and no optimizer's step has been seen; until the first, "
                f"--hang-timeout allows {timeout * _SLOW_WORK_FACTOR:g} s"
            )

    def _end_pause(self) -> None:
        self._longest_pause[self._is_slow_work] = max(self._longest_pause[self._is_slow_work], self._idle)
        if self._was_diagnosed:
            self._recovered_stall_seconds += self._idle
            self._say(f"the job is making progress again, after {self._idle:.0f} s")
        self._next_diagnosis_at = 0.0
        self._was_diagnosed = False
        self._next_probe_at = 0.0

    def _limit(self, statuses: Sequence[RankStatus]) -> float | None:
        """The seconds without progress after which the present pause is a stall, or None if that is unknown."""
        settings = self._settings
        longest = self._longest_pause[self._is_slow_work]
        # Ranks that are late for setup() are named by --join-timeout.
        joining = settings.join_timeout + 10 if any(status.phase == Phase.JOINING for status in statuses) else 0
        if settings.hang_timeout:
            return joining + settings.hang_timeout * (_SLOW_WORK_FACTOR if self._is_slow_work else 1)
        if all(not status.reports and status.phase == Phase.TRAINING for status in statuses):
            return None  # a loop of the user's own, which may never report
        limit = max(_MIN_STALL_IN_SLOW_WORK if self._is_slow_work else _MIN_STALL, _STALL_FACTOR * longest)
        if settings.collective_timeout and not self._is_slow_work:
            # Diagnose before the framework's timeout, whose error blames a healthy rank.
            just_before = max(settings.collective_timeout - 3, settings.collective_timeout / 2, 2)
            limit = min(limit, just_before) if 2 * longest < just_before else limit
        return joining + limit

    def _limit_while_running(self, limit: float) -> float:
        """How long a pause may last while a rank still runs Python code. An unchanged script cannot mark slow work."""
        if not self._settings.hang_timeout:
            return _MIN_STALL_IN_SLOW_WORK
        return limit * _SLOW_WORK_FACTOR if self._is_inferred else 0

    def _diagnose(self, reports: list[RankReport], limit: float, slow_work: str | None) -> None:
        idle = min(report.idle for report in reports)
        timeout = self._settings.hang_timeout
        if idle < limit - 0.1:  # another node had made progress since its last statuses
            return
        if any(report.state == "traced" for report in reports):
            self._children.resumed_at = time.monotonic()
            return
        if idle < self._limit_while_running(limit) and any(report.is_running for report in reports):
            self._next_diagnosis_at = idle + limit  # probably work of the script's own, such as an evaluation
            return
        culprits = diagnosis.find_culprits(reports)
        step = max(report.step for report in reports)
        when = (f" after step {step}" if step >= 0 else "") + (f", {slow_work}" if slow_work else "")
        text = f"no progress for {idle:.0f} s{when}: {diagnosis.describe(reports, culprits)}"
        if not (self._is_inferred or any(report.reports for report in reports)):
            text += "\n  No rank has reported any progress. A loop of your own must call strategy.heartbeat()."
        if not timeout:
            self._was_diagnosed = True
            return self._say(f"{text}\n  Nothing has been ended; --hang-timeout would end such a job.")
        self._say(text)
        name = diagnosis.name_ranks(culprits) if culprits else "the job"
        host = diagnosis.name_hosts(culprits)
        reason = f"hung: there was no progress for {idle:.0f} s{when} (see --hang-timeout)"
        self._fail(Failure(name=name, host=host, code=HANG_EXIT_CODE, reason=reason, is_root_cause=True))

    def _end_if_deadlocked(self, reports: list[RankReport]) -> None:
        """Ranks pass through collectives at slightly different times, so two probes in a row must agree."""
        positions = {report.name: (report.collective, report.stack, report.reports) for report in reports}
        previous_positions = self._last_positions
        self._last_positions = positions
        rank = diagnosis.find_deadlocked_handler(reports)
        if rank and positions == previous_positions:
            reason = "raised, and then entered a collective that the other ranks are not in"
            self._fail(
                Failure(
                    name=rank.name, host=rank.host, code=1, reason=reason, exception=rank.exception, is_root_cause=True
                )
            )

    def _request_stacks(self, on_done: Callable[[list[RankReport]], None], will_end: bool) -> None:
        """Ask every rank of the job for a report."""
        may_wake = will_end and bool(self._settings.hang_timeout)
        self._request = _StackRequest(self._peers.connections, on_done)
        self._peers.send({"event": "send stacks", "id": self._request.id, "may_wake": may_wake})
        self._probe_local_ranks(may_wake, lambda reports: self._add_reports(0, reports))
        timeout = _NODE_ANSWER_TIMEOUT + len(self._peers.connections) / _STATUS_RATE
        self._loop.after("stacks", timeout, self._give_up_on_silent_nodes)

    def _probe_local_ranks(self, may_wake: bool, on_done: Callable[[list[RankReport]], None]) -> None:
        if self._probe:
            self._probe.cancel()
        self._probe = StackProbe(self._loop, self._children, may_wake, on_done)

    def _give_up_on_silent_nodes(self) -> None:
        if self._request is None:
            return
        for silent in list(self._request.awaited.values()):
            if silent is not None:
                reports = [RankReport(f"rank {number}", silent.host, "unreachable") for number in silent.ranks]
                self._add_reports(silent.node, reports)

    def _add_reports(self, node: int, reports: list[RankReport]) -> None:
        request = self._request
        if request is None or node not in request.awaited:
            return
        del request.awaited[node]
        request.reports += reports
        if not request.awaited:
            self._request = None
            self._loop.cancel("stacks")
            request.on_done(request.reports)


class _StackRequest:
    """The reports that have arrived so far in answer to one request."""

    def __init__(self, connections: Sequence[Connection], on_done: Callable[[list[RankReport]], None]) -> None:
        self.id = time.monotonic_ns()
        self.on_done = on_done
        self.awaited: dict[int, Connection | None] = {0: None} | {
            connection.node: connection for connection in connections
        }
        self.reports: list[RankReport] = []


def _slow_work(statuses: Sequence[RankStatus]) -> str | None:
    """Describe what the job is doing, if that is allowed to take far longer than a step."""
    # A rank that is still training has not reached the others' shared activity, so they are waiting for it.
    have_all_arrived = all(status.phase != Phase.TRAINING or status.is_starting for status in statuses)
    for status in statuses:
        if status.phase == Phase.IN_OWN_ACTIVITY or (status.phase == Phase.IN_SHARED_ACTIVITY and have_all_arrived):
            return f"while {status.activity}"
    if any(status.is_compiling for status in statuses):
        return "while compiling"
    starting = [status for status in statuses if status.is_starting]
    # Some ranks may never report, so only the job's first few reports can belong to another rank's first step.
    if len(starting) == len(statuses) or (starting and max(status.reports for status in statuses) <= 3):
        return "before the end of the first step"
    return None
