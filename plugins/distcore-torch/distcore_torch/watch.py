"""Watch a PyTorch script that does not import distcore. An optimizer's step is its progress.

``distcore run`` imports this in each rank, once the script has imported torch.
"""

from __future__ import annotations

import atexit
import contextlib
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import distcore
from distcore_torch.accelerate.lone_ranks import why_ranks_are_separate
from distcore_torch.strategy.group import ProcessGroupStrategy, let_gloo_finish

if TYPE_CHECKING:
    from distcore_torch.strategy.internals import FlightRecorder


class TorchWatcher(distcore.ScriptWatcher):
    """Counts the steps of every optimizer, and reads the collectives from torch's flight recorder."""

    frameworks: ClassVar[Sequence[str]] = ProcessGroupStrategy.frameworks
    compiler_modules: ClassVar[Collection[str]] = ProcessGroupStrategy.compiler_modules
    joining_functions: ClassVar[Collection[str]] = ("torch.distributed.distributed_c10d.init_process_group",)
    working_functions: ClassVar[Collection[str]] = {
        "torch.nn.modules.module._call_impl",
        "torch.autograd.backward",
        "torch.utils.data.dataloader.__next__",
        "torch.cuda.graphs.replay",
    }
    slow_functions: ClassVar[Mapping[str, str]] = {
        "torch.serialization.save": "saving",
        "torch.serialization.load": "loading",
        "torch.distributed.checkpoint.state_dict_saver.save": "saving",
        "torch.distributed.checkpoint.state_dict_loader.load": "loading",
        "safetensors.torch.save_file": "saving",
        "accelerate.accelerator.save_state": "saving",
        "deepspeed.runtime.engine.save_checkpoint": "saving",
        "transformers.modeling_utils.save_pretrained": "saving",
        "transformers.trainer._save_checkpoint": "saving",
        "transformers.trainer.save_model": "saving",
        "transformers.trainer.evaluate": "evaluating",
        "transformers.trainer.push_to_hub": "uploading",
        "huggingface_hub.hf_api.create_commit": "uploading",
    }

    def __init__(self) -> None:
        super().__init__()
        self._steps: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()
        self._furthest_step = 0
        self._counts_earlier_attempts = False
        self._had_group = False
        self._recorder: FlightRecorder | None = None

    def install(self) -> None:
        register_optimizer_step_post_hook(self._after_step)
        atexit.register(self._before_exit)

    def has_joined(self) -> bool:
        has_group = dist.is_available() and dist.is_initialized()
        self._had_group |= has_group
        return has_group

    def pending_collective(self) -> str | None:
        return self._flight_recorder().pending_collective() if self.has_joined() else None

    def count_collectives(self) -> int:
        return self._flight_recorder().count_finished() if self.has_joined() else 0

    def reason_to_fail(self) -> str | None:
        return why_ranks_are_separate(has_own_group=self.has_joined() or self._had_group)

    def _before_exit(self) -> None:
        if self.has_joined():  # many scripts never destroy their group
            let_gloo_finish()

    def _flight_recorder(self) -> FlightRecorder:
        if self._recorder is None:
            # That module may itself be what imported torch, so it cannot be imported when this one is.
            from distcore_torch.strategy.internals import FlightRecorder

            self._recorder = FlightRecorder()
        return self._recorder

    def _after_step(self, optimizer: torch.optim.Optimizer, arguments: object, keywords: object) -> None:
        if torch.compiler.is_compiling() or not self.is_active:  # a report would break a compiled step's graph
            return
        step = self._steps[optimizer] + 1 if optimizer in self._steps else self._first_step_of(optimizer)
        self._steps[optimizer] = step
        self._furthest_step = max(self._furthest_step, step)  # a script may step several optimizers in turn
        self.report_step(self._furthest_step, counts_earlier_attempts=self._counts_earlier_attempts)

    def _first_step_of(self, optimizer: torch.optim.Optimizer) -> int:
        """Adam and its like count their steps, so a script that has resumed goes on from the right number."""
        reason = self.reason_to_fail()
        if reason:
            raise distcore.LaunchError(f"this rank {reason}")
        state = next(iter(optimizer.state.values()), None)
        if isinstance(state, dict):
            with contextlib.suppress(KeyError, TypeError, ValueError, RuntimeError):
                step = max(int(state["step"]), 1)
                self._counts_earlier_attempts = True
                return step
        return 1
