"""The factor that keeps fp16 gradients from vanishing."""

from __future__ import annotations

_FIRST_VALUE = 2.0**16
_GROWTH_INTERVAL = 2000


class LossScale:
    """A factor for every loss, which halves after an overflow and doubles after 2,000 steps without one.

    The frameworks' own scalers follow the same rule, but each sees only one rank's gradients.
    """

    def __init__(self, is_dynamic: bool = False) -> None:
        #: Whether it changes at all. If not, it is 1.
        self.is_dynamic = is_dynamic
        self.value = _FIRST_VALUE if is_dynamic else 1.0
        #: The steps since the value last changed.
        self.good_steps = 0

    def update(self, is_finite: bool) -> None:
        """Follow a step whose gradient was finite, or was not."""
        if not is_finite:
            # A run of bad samples must not leave a scale at which every gradient is rounded to zero.
            self.value = max(self.value / 2, 1.0)
            self.good_steps = 0
            return
        self.good_steps += 1
        if self.good_steps >= _GROWTH_INTERVAL:
            self.value *= 2
            self.good_steps = 0

    def state(self) -> tuple[float, int] | None:
        """What a checkpoint stores."""
        return (self.value, self.good_steps) if self.is_dynamic else None

    def restore(self, state: tuple[float, int] | None) -> None:
        """Go on from a checkpoint's ``state()``, if both that job and this one are in fp16."""
        if self.is_dynamic and state is not None:
            self.value, self.good_steps = state
