"""Have a skipped step leave the model's buffers as they were, so that one NaN does not ruin its statistics."""

from __future__ import annotations

from typing import SupportsFloat

from distcore.training.backend import AnyBackend


class KeptBuffers:
    """Tells the backend when to copy the buffers, which is as late as the Engine can before a step's forward passes."""

    def __init__(self, backend: AnyBackend) -> None:
        self._backend = backend
        self._has_seen_forward = False

    def before_passes(self) -> None:
        """The Engine is about to run a step's passes."""
        self._backend.keep_buffers()
        self._has_seen_forward = True

    def before_own_forward(self) -> None:
        """The script has entered ``autocast``, perhaps for the first forward pass of a step."""
        if not self._has_seen_forward and self._backend.optimizers:
            self.before_passes()

    def restart(self) -> None:
        """Copy them now, for a script whose forward passes the Engine does not hear of."""
        self._has_seen_forward = False
        if self._backend.optimizers:
            self._backend.keep_buffers()

    def after_update(self, norm: SupportsFloat) -> None:
        self._backend.restore_buffers(norm)
        if self._has_seen_forward:
            self._has_seen_forward = False
        else:
            self.restart()
