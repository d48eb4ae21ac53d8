"""Let Transformers' Trainer, and so TRL's, save and stop on a signal, and go on after a restart."""

from __future__ import annotations

import json
import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import torch.distributed as dist
from transformers import TrainerCallback

import distcore
from distcore_torch.accelerate.lone_ranks import why_ranks_are_separate

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from transformers import TrainerControl, TrainerState, TrainingArguments


def last_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """The Trainer's newest whole checkpoint, or None, for ``trainer.train(resume_from_checkpoint=...)``.

    Unlike ``resume_from_checkpoint=True``, it works on a first run too, and passes over a save that a kill cut short.

    Args:
        output_dir: The Trainer's ``output_dir``, which need not exist.
    """
    folders = {}
    for folder in Path(output_dir).glob("checkpoint-*"):
        number = re.fullmatch(r"checkpoint-([0-9]+)", folder.name)
        if number:
            folders[int(number[1])] = folder
    for step in sorted(folders, reverse=True):
        if _has_trainer_state(folders[step]) and not _marker(output_dir, step).exists():
            return str(folders[step])
    return None


def _has_trainer_state(folder: Path) -> bool:
    """The main rank writes this file last."""
    try:
        json.loads((folder / "trainer_state.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True


def _marker(output_dir: str | os.PathLike[str], step: int) -> Path:
    """The file that exists until every rank has finished a save. The Trainer uploads no name that starts with ``_``."""
    return Path(output_dir, f"_checkpoint-{step}.incomplete")


class DistcoreCallback(TrainerCallback):  # type: ignore[misc]  # Transformers is not analysed
    """A callback that reports the Trainer's progress to ``distcore run``, and saves and exits on TERM or USR1.

    After that save it ends the script, so that the code after ``train()`` does not take a half-trained model for a
    finished one.
    """

    def __init__(self) -> None:
        self._strategy: distcore.Strategy | None = None
        self._activity = ExitStack()
        self._is_stopping = False
        #: The learning rates, once the Trainer has begun a step beyond its last.
        self._withheld_rates: list[float] | None = None

    def __reduce__(self) -> tuple[type[DistcoreCallback], tuple[()]]:
        """A search for hyperparameters copies the Trainer to other processes."""
        return type(self), ()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        reason = why_ranks_are_separate(has_own_group=False)
        if reason:
            raise distcore.LaunchError(f"this rank {reason}")
        accelerator = "cpu" if args.device.type == "cpu" else "auto"
        strategy = distcore.get_strategy("torch", {"resources": {"accelerator": accelerator}})
        _require_resumed(args, state, strategy.environment.restart_count)
        self._leave()
        self._strategy = strategy
        self._withheld_rates = None
        if dist.is_available() and dist.is_initialized():  # a Trainer that has no process group must not be given one
            strategy.setup()
        strategy.should_stop()  # installs the handlers; a signal that has come already stops the first step

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, optimizer: Optimizer, **__: object
    ) -> None:
        self._activity.close()
        # A Trainer that resumes from its last step takes one more before it looks at max_steps, and no callback can
        # prevent that. Without a learning rate the step leaves the weights as they are.
        if state.global_step >= state.max_steps:
            self._withheld_rates = [group["lr"] for group in optimizer.param_groups]
            for group in optimizer.param_groups:
                group["lr"] = 0.0

    def on_substep_end(self, *_: object, **__: object) -> None:
        if self._strategy:
            self._strategy.heartbeat()

    on_prediction_step = on_substep_end

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, optimizer: Optimizer, **_: object
    ) -> None:
        if self._strategy is None:
            return
        if self._withheld_rates is not None:
            for group, rate in zip(optimizer.param_groups, self._withheld_rates, strict=True):
                group["lr"] = rate
        self._strategy.heartbeat(state.global_step)
        is_last_step = state.global_step >= state.max_steps
        if not is_last_step and self._strategy.should_stop():
            self._is_stopping = True
            control.should_save = True
            control.should_evaluate = False
            args.save_only_model = False
        self._begin_what_follows(args, state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._begin_what_follows(args, state, control)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if control.should_save:
            self._begin_saving(args, state)

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if self._strategy is None:
            return
        self._strategy.barrier()
        if args.should_save:
            _marker(args.output_dir, state.global_step).unlink(missing_ok=True)
        if not self._is_stopping:
            return
        if state.is_world_process_zero:
            message = f"stopped by a signal, and saved step {state.global_step} in {args.output_dir}"
            print(f"distcore: {message}", file=sys.stderr, flush=True)
        self._leave()
        raise SystemExit(0)

    def on_train_end(self, *_: object, **__: object) -> None:
        self._leave()

    def _begin_what_follows(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        if self._withheld_rates is not None:  # the last step has been saved and evaluated before
            control.should_save = False
            control.should_evaluate = False
        if control.should_evaluate:
            self._begin_activity("evaluating")
        elif control.should_save:
            self._begin_saving(args, state)
        elif control.should_training_stop:
            self._begin_activity("finishing")  # such as loading the best model

    def _begin_saving(self, args: TrainingArguments, state: TrainerState) -> None:
        if self._strategy is None:
            return
        self._begin_activity("saving")
        if args.should_save:
            os.makedirs(args.output_dir, exist_ok=True)
            _marker(args.output_dir, state.global_step).touch()

    def _begin_activity(self, name: str) -> None:
        """Until the next activity or step, give this rank the launcher's extra time for slow work."""
        self._activity.close()
        if self._strategy:
            self._activity.enter_context(self._strategy.activity(name))

    def _leave(self) -> None:
        self._activity.close()
        if self._strategy is not None:
            self._strategy.stop_polling()
            self._strategy.teardown()
        self._strategy = None


def _require_resumed(args: TrainingArguments, state: TrainerState, restart_count: int) -> None:
    """A restarted job that began again would overwrite its own checkpoints, and might never reach its end."""
    checkpoint = last_checkpoint(args.output_dir) if restart_count and not state.global_step else None
    if checkpoint:
        raise distcore.LaunchError(
            f"the job has been restarted, but the Trainer begins at step 0 and not from {checkpoint}; call "
            "trainer.train(resume_from_checkpoint=distcore_torch.huggingface.last_checkpoint(args.output_dir))"
        )
