"""Let the ranks agree to stop within a step's own exchange, so that ``should_stop()`` needs none."""

from __future__ import annotations

from collections.abc import Callable


class StopVote:
    """Whether any rank had been signalled when the last step made its exchange."""

    def __init__(self) -> None:
        self._was_signalled: Callable[[], bool] | None = None
        self._result: bool | None = None

    def open(self, was_signalled: Callable[[], bool]) -> None:
        """Vote in each step from now on. Until the script asks whether to stop, a signal must be free to end it."""
        self._was_signalled = was_signalled

    def close(self) -> None:
        self._was_signalled = None
        self._result = None

    def cast(self) -> float:
        """This rank's vote, to be added up over the ranks."""
        return float(self._was_signalled is not None and self._was_signalled())

    def record(self, votes: float) -> None:
        if self._was_signalled is not None:
            self._result = votes > 0

    def take(self) -> bool | None:
        """The result, once; None where no step has ended since it was last taken."""
        result = self._result
        self._result = None
        return result

    def take_if_negative(self) -> bool:
        """Take the result if no rank had been signalled, and return whether that is so."""
        return self._result is False and self.take() is False
