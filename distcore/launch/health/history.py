"""Record each attempt at the job, to decide whether another is worth making and to report where the time went."""

from __future__ import annotations

import signal
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from distcore.launch.model import HANG_EXIT_CODE, Failure
from distcore.supervision.progress import Progress

#: A script that reports no progress is assumed to have made some if it ran for this long after ``setup()``.
_MIN_USEFUL_RUN = 30.0


class Outcome(NamedTuple):
    """One attempt, as this node saw it. Times are ``time.monotonic()``, or 0 for an event that never happened."""

    failure: Failure | None
    started_at: float
    joined_at: float
    #: When the failure was noticed, or the last worker exited.
    ended_at: float
    #: The last report of the rank that got furthest.
    progress: Progress | None
    seconds_in_activities: Mapping[str, float]
    #: The stalls that were diagnosed and then ended by themselves.
    seconds_stalled: float
    #: Whether a rank was in the middle of a save when it ended.
    was_saving: bool = False

    @property
    def step(self) -> int:
        return self.progress.step if self.progress else -1

    @property
    def has_hung(self) -> bool:
        return self.failure is not None and self.failure.code == HANG_EXIT_CODE and self.failure.is_root_cause


class History:
    """The outcomes of the attempts so far."""

    def __init__(self) -> None:
        self._started_at = time.monotonic()
        self._outcomes: list[Outcome] = []
        self._last_step = -1
        self._failures_without_progress = 0

    def add(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)

    def reason_to_give_up(self, step: int) -> str | None:
        """Call it once for each failed attempt, with the furthest step that any rank reported in it."""
        previous_step = self._last_step
        self._last_step = step
        if len(self._outcomes) < 2 or self._may_have_progressed(step, previous_step):
            self._failures_without_progress = 0
            return None
        latest = self._outcomes[-1]
        if latest.was_saving and latest.failure and latest.failure.code == 128 + signal.SIGKILL:
            return None  # it reached its next save, and a kill from outside says nothing about the script
        self._failures_without_progress += 1
        before, now = (
            (outcome.failure.name, outcome.failure.code) for outcome in self._outcomes[-2:] if outcome.failure
        )
        # The same failure twice at one step comes from the script or the data. Two different ones may be bad luck.
        is_repeat = step == previous_step >= 0 and before == now
        if not is_repeat and self._failures_without_progress < 2:
            return None
        where = f"after step {step}" if step >= 0 else "before its first step"
        return f"the job failed again {where} with no progress since the attempt before, so a restart would not help"

    def _may_have_progressed(self, step: int, previous_step: int) -> bool:
        """If the script reports too little to tell, assume that it made progress."""
        latest = self._outcomes[-1]
        if any(outcome.progress and outcome.progress.is_inferred for outcome in self._outcomes[-2:]):
            return True  # a watcher may count the steps of a resumed script from 1
        if max(step, previous_step) >= 0:
            return step > previous_step
        if not any(outcome.progress for outcome in self._outcomes):
            return True
        if latest.progress and latest.progress.first_step_at:
            return True  # heartbeats without step numbers
        is_known_to_report = any(outcome.progress and outcome.progress.reports for outcome in self._outcomes)
        ran_for = latest.ended_at - latest.joined_at if latest.joined_at else 0
        return ran_for > _MIN_USEFUL_RUN and not (is_known_to_report or latest.has_hung)

    def time_report(self) -> str | None:
        """Return where the time went, or None if the job neither restarted nor stalled."""
        restarts = len(self._outcomes) - 1
        if restarts < 1 and not any(outcome.has_hung or outcome.seconds_stalled for outcome in self._outcomes):
            return None
        total = time.monotonic() - self._started_at
        spent = self._seconds_by_use()
        spent["starting and ending processes"] = total - sum(spent.values())
        rows = [(use, seconds) for use, seconds in spent.items() if seconds >= 0.05]
        lines = [f"  {_duration(seconds):>12}  {seconds / total:4.0%}  {use}" for use, seconds in rows]
        noun = "restart" if restarts == 1 else "restarts"
        return "\n".join([f"the job took {_duration(total)}, with {restarts} {noun}:", *lines])

    def _seconds_by_use(self) -> dict[str, float]:
        spent: defaultdict[str, float] = defaultdict(float, training=0)
        lost_steps = 0
        lost_seconds = 0.0
        for index, outcome in enumerate(self._outcomes):
            progress = outcome.progress
            last_active_at = progress.updated_at if progress and outcome.has_hung else outcome.ended_at
            spent["stalled"] += outcome.seconds_stalled + outcome.ended_at - last_active_at
            if progress is None or not progress.first_step_at:
                spent["running with no step reported"] += last_active_at - outcome.started_at
                continue
            spent["loading, up to the end of the first step"] += progress.first_step_at - outcome.started_at
            for activity, seconds in outcome.seconds_in_activities.items():
                spent[activity] += seconds
            other_uses = outcome.seconds_stalled + sum(outcome.seconds_in_activities.values())
            training = max(last_active_at - progress.first_step_at - other_uses, 0)
            resumed = next((later.progress for later in self._outcomes[index + 1 :] if later.step > 0), None)
            repeated = 0
            if resumed and resumed.first_step > 0 and progress.step > 0:
                repeated = max(progress.step - resumed.first_step + 1, 0)
            wasted = training * min(repeated / max(progress.step - progress.first_step, 1), 1)
            spent["training"] += training - wasted
            lost_steps += repeated
            lost_seconds += wasted
        spent[f"{lost_steps} step(s) that were not saved, and were done again"] = lost_seconds
        return spent


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
