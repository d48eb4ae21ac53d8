"""The geo mode."""

from __future__ import annotations

import time
import zlib
from collections.abc import Mapping
from typing import Any

from paddle.static import Program

from distcore_paddle.parameter_server import saved
from distcore_paddle.parameter_server.modes.base import AsyncMode


class GeoMode(AsyncMode):
    """Each trainer optimizes a copy of the model, and a thread of Paddle's exchanges the changes."""

    _QUIET_SECONDS = 0.3
    _MOST_POLLS = 30

    def _minimize(self) -> Program:
        """Split the program, with the optimizer's learning rate for the remote tables.

        In this mode Paddle gives the tables that only servers hold a learning rate of 0.
        """
        configs: Mapping[str, Any] = self.context.native.trainer_desc_configs
        remote = configs["remote_sparse"]
        if remote:
            rules = [f"{part}_sgd_param.{rule}" for part in ("embed", "embedx") for rule in ("adam", "naive")]
            rates = {f"accessor.{rule}.learning_rate": self.context.optimizer.get_lr() for rule in rules}
            self._configure_tables({name: rates | self.context.tables.get(name, {}) for name in remote})
        return super()._minimize()

    def start(self, resume_from: str | None) -> None:
        self._initialise(resume_from)  # before connecting, which copies trainer 0's weights to the others
        self._connect()
        if resume_from is not None and self._has_remote_tables:
            self._load_tables(resume_from)

    @property
    def _has_remote_tables(self) -> bool:
        return any(op.type == "distributed_lookup_table" for op in self.program.global_block().ops)

    def _pull_dense(self) -> None:
        pass

    def save(self, folder: str) -> None:
        """Save trainer 0's copy, and any remote tables.

        geo's servers write no tables, so trainer 0 saves its copy once the exchanges have stopped changing it.
        """
        previous = None
        for _ in range(self._MOST_POLLS):
            digests = self.context.all_gather([zlib.crc32(array.data) for array in self._arrays().values()])
            if digests == previous:
                break
            previous = digests
            time.sleep(self._QUIET_SECONDS)
        if self.context.environment.global_rank == 0:
            saved.write_arrays(folder, self._arrays())
        if self._has_remote_tables:
            super().save(folder)
        self.context.all_gather(None)
