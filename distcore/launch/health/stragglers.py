"""Name a rank that is steadily slower than the rest.

Synchronous ranks all take the same time for a step, so the only sign of a slow rank is that it waits less.
Each rank's monitor thread samples whether it is waiting. The samples are noisy, so each rank's lag is summed over
successive windows (a CUSUM test), with limits at which chance should name no rank in a month of training.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from distcore.launch.health.probe import RankStatus
from distcore.supervision.progress import Phase

#: A window closes once every rank has this many new reports and samples, so that one long pause fills only one.
_WINDOW_REPORTS = 4
_WINDOW_SAMPLES = 10
#: A rank is not slow unless its share of time spent waiting is this far below the median rank's.
_TOLERATED_LAG = 0.2
_ALARM_SCORE = 25.0
#: This makes an alarm need at least three windows.
_MAX_SCORE_PER_WINDOW = 9.0


class Stragglers:
    """Each rank's score for being slow."""

    def __init__(self) -> None:
        self._window_start: dict[str, RankStatus] = {}
        self._scores: dict[str, float] = {}
        self._named: set[str] = set()

    def update(self, statuses: Sequence[RankStatus]) -> list[str]:
        """Return a message for each rank that has now shown itself to be slow."""
        start = self._window_start
        is_training = all(status.phase in (Phase.TRAINING, Phase.AFTER_ACTIVITY) for status in statuses)
        if len(statuses) < 2 or len(start) != len(statuses) or not is_training or statuses[0].is_starting:
            self._window_start = {status.name: status for status in statuses}
            return []
        samples = min(status.samples - start[status.name].samples for status in statuses)
        reports = min(status.reports - start[status.name].reports for status in statuses)
        if samples < _WINDOW_SAMPLES or reports < _WINDOW_REPORTS:
            return []
        self._window_start = {status.name: status for status in statuses}
        shares = [_waiting_share(start[status.name], status) for status in statuses]
        typical = statistics.median(shares)
        messages = []
        for index, status in enumerate(statuses):
            others = shares[1 - index] if len(shares) == 2 else typical
            lag = others - shares[index]
            weight = max(1, 2 * lag)  # shares near 0 and 1 have less noise
            gain = min(samples * weight * (lag - _TOLERATED_LAG), _MAX_SCORE_PER_WINDOW)
            score = max(self._scores.get(status.name, 0) + gain, 0)
            self._scores[status.name] = score
            if score > _ALARM_SCORE and status.name not in self._named:
                self._named.add(status.name)
                messages.append(
                    f"{status.name} on {status.host} is steadily slower than the rest: they wait about {others:.0%} of "
                    f"the time, and it waits {shares[index]:.0%}; check its device, its data and the load on its host"
                )
        return messages


def _waiting_share(before: RankStatus, after: RankStatus) -> float:
    return (after.waiting_samples - before.waiting_samples) / (after.samples - before.samples)
