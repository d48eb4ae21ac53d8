"""The loss and the progress of ``Trainer.train``."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np
import paddle
from paddle.static import Program, Variable

_POLL_SECONDS = 0.5
_TOTALS = ("distcore_loss_sum", "distcore_step_count")


class Progress:
    """Counts one worker's steps, tells the launcher of them, and prints a line now and then."""

    def __init__(self, heartbeat: Callable[[int], None], is_printing: bool) -> None:
        self._heartbeat = heartbeat
        self._is_printing = is_printing
        self.steps = 0
        self.begin(None)

    def begin(self, print_every: int | None) -> None:
        self._print_every = print_every
        self._loss_sum = 0.0
        self._first_step = self.steps
        self._last_line = (self.steps, 0.0, time.monotonic())

    @property
    def mean_loss(self) -> float | None:
        """The mean loss since ``begin``, or None if there has been no step."""
        return self._loss_sum / (self.steps - self._first_step) if self.steps > self._first_step else None

    def add(self, loss_sum: float, steps: int = 1) -> None:
        self.steps += steps
        self._loss_sum += loss_sum
        self._heartbeat(self.steps)
        step, earlier_sum, then = self._last_line
        if self._is_printing and self._print_every and self.steps - step >= self._print_every:
            count = self.steps - step
            now = time.monotonic()
            loss = (self._loss_sum - earlier_sum) / count
            print(f"step {self.steps}: loss {loss:.4f}, {(now - then) / count:.3g} s/step", flush=True)
            self._last_line = (self.steps, self._loss_sum, now)

    @contextlib.contextmanager
    def following(self, program: Program, loss: Variable) -> Iterator[None]:
        """Follow Paddle's Dataset trainer, which returns nothing, through totals that the program itself keeps."""
        _add_totals(program, loss)
        loss_sum, count = (paddle.static.global_scope().var(name).get_tensor() for name in _TOTALS)
        for tensor in (loss_sum, count):
            tensor.set(np.zeros(1, "float64"), paddle.CPUPlace())
        seen_sum = 0.0
        seen_count = 0
        ended = threading.Event()

        def read() -> None:
            nonlocal seen_sum, seen_count
            total = np.array(loss_sum).item()
            steps = round(np.array(count).item())
            if steps > seen_count:
                self.add(total - seen_sum, steps - seen_count)
                seen_sum = total
                seen_count = steps

        def poll() -> None:
            while not ended.wait(_POLL_SECONDS):
                read()

        thread = threading.Thread(target=poll, name="distcore-progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
        read()


def _add_totals(program: Program, loss: Variable) -> None:
    block = program.global_block()
    if block.has_var(_TOTALS[0]):
        return
    with paddle.static.program_guard(program, Program()), program._backward_role_guard():
        terms = (paddle.mean(block.var(loss.name)).astype("float64").reshape([1]), paddle.ones([1], "float64"))
        for name, term in zip(_TOTALS, terms, strict=True):
            total = block.create_var(name=name, shape=[1], dtype="float64", persistable=True)
            block.append_op(type="elementwise_add", inputs={"X": total, "Y": term}, outputs={"Out": total})
