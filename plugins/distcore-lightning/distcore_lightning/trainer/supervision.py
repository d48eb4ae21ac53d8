"""Report a Trainer's progress to the launcher, and save and exit when a scheduler asks the job to stop."""

from __future__ import annotations

import importlib
import os
import shutil
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from distcore_lightning.internals import QuickCallback, overrides, replace, signals
from distcore_lightning.job import LightningJob
from distcore_lightning.ranks import children
from distcore_lightning.trainer.last_checkpoint import LastCheckpoint

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class Supervision(QuickCallback):
    """A callback that sends heartbeats, and polls for stop signals after each update."""

    #: The copy of Lightning that the class belongs to.
    package: str

    def __init__(self, job: LightningJob, handles_signals: bool) -> None:
        signals.require_known_handler(self.package)
        self._job = job
        self.last_checkpoint = LastCheckpoint(job, self.package)
        self._handles_signals = handles_signals
        self._activity = ExitStack()
        self._is_in_activity = False
        self._is_polling = False
        self._script_polls_before_fit = 0
        self._step = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_activity": ExitStack()}

    def begin_activity(self, name: str) -> None:
        """Until the next activity or training batch, give this rank the launcher's extra time for slow work."""
        self._activity.close()
        self._activity.enter_context(self._job.activity(name))
        self._is_in_activity = True

    @overrides
    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        signals.use_lightnings_handlers(trainer, stage != "fit" or not self._handles_signals)

    @overrides
    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._handles_signals:
            self._is_polling = True
            self._script_polls_before_fit = self._job.script_polls
            self._job.poll_stop_signals()  # installs the handlers; a pending signal stops the first step

    def begin_batch(self) -> None:
        if self._is_in_activity:
            self._is_in_activity = False
            self._activity.close()

    @overrides
    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *details: Any) -> None:
        step = trainer.global_step
        has_updated = step > self._step
        self._step = step
        self._job.heartbeat(step)
        is_last = trainer.is_last_batch
        if is_last:
            self.begin_activity("ending an epoch")
        # A checkpoint must hold all that was trained. One from an epoch's last batch resumes without that epoch's
        # validation and hooks, so that batch counts only if the epoch has no other update.
        can_resume = details[-1] < trainer.accumulate_grad_batches if is_last else has_updated
        is_left_to_script = self._job.script_polls > self._script_polls_before_fit
        may_stop = self._is_polling and not is_left_to_script and can_resume and self._job.may_stop()
        if may_stop and self._job.poll_stop_signals():
            module.on_train_batch_end(*details)  # Lightning would call it next, and it may update weights or a schedule
            self._stop(trainer)

    @overrides
    def on_validation_start(self, *_: object) -> None:
        self.begin_activity("evaluating")

    @overrides
    def on_validation_batch_end(self, *_: object, **__: object) -> None:
        self._job.heartbeat()

    on_test_start = on_validation_start
    on_predict_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_predict_batch_end = on_validation_batch_end

    @overrides
    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._step = trainer.global_step
        self.last_checkpoint.note_start(trainer)

    @overrides
    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.last_checkpoint.note_end(trainer)

    @overrides
    def teardown(self, *_: object, **__: object) -> None:
        self._activity.close()
        if self._is_polling and not self._job.script_polls:
            self._job.stop_polling()
        self._is_polling = False

    @overrides
    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        children.note_exception(exception)
        self.teardown()

    def _stop(self, trainer: Trainer) -> None:
        self._is_polling = False  # a second signal must not end the process while it exits
        self.begin_activity("saving")
        path = self._save(trainer)
        if trainer.is_global_zero:
            message = f"stopped by a signal at step {trainer.global_step}; resume with fit(ckpt_path={path!r})"
            print(f"distcore: {message}", file=sys.stderr, flush=True)
        # This is the SystemExit that Lightning raises on TERM. If fit() returned, the script would go on as if it had
        # finished training.
        raise importlib.import_module(f"{self.package}.utilities.exceptions").SIGTERMException

    def _save(self, trainer: Trainer) -> str:
        path: str = self._job.broadcast(self.last_checkpoint.path(trainer) if trainer.is_global_zero else "")
        if hasattr(trainer.checkpoint_callback, "CHECKPOINT_NAME_LAST"):  # it is a ModelCheckpoint
            replace(trainer.checkpoint_callback, "last_model_path", path)
        self.last_checkpoint.note_stop(trainer, path)
        if trainer.is_global_zero and os.path.islink(path):  # save_last="link" points it at another checkpoint
            os.unlink(path)
        if not self._job.broadcast(os.path.isdir(path)):
            trainer.save_checkpoint(path)
            return path
        # A sharded checkpoint is a folder. Overwriting it in place would ruin it if the grace period ran out.
        new = f"{path}.new"
        old = f"{path}.old"
        if trainer.is_global_zero:
            for leftover in (new, old):
                shutil.rmtree(leftover, ignore_errors=True)
        self._job.barrier()
        trainer.save_checkpoint(new)
        if trainer.is_global_zero:
            os.rename(path, old)
            os.rename(new, path)
            shutil.rmtree(old)
        self._job.barrier()
        return path
