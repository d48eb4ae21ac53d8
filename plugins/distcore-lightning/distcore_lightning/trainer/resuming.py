"""Make a resumed Trainer continue exactly as the interrupted one would have.

Lightning alone reads a resumed epoch's data from the start, counts an epoch that was stopped as finished, and loses the
gradients of an unfinished accumulation window.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch

from distcore_lightning import run_record
from distcore_lightning.internals import QuickCallback, fit_loop, overrides, replace
from distcore_lightning.job import LightningJob
from distcore_lightning.run_record import Position, RankPosition, RunRecord
from distcore_lightning.trainer import randomness
from distcore_lightning.trainer.data import TrainingData

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

    from distcore_lightning.layouts.base import Layout


@dataclass
class _Loaded:
    """What a checkpoint says, from loading it until the first batch."""

    progress: fit_loop.SavedProgress
    record: RunRecord | None


class Resuming(QuickCallback):
    """A callback that records the job in each checkpoint, and positions the data when training resumes."""

    def __init__(self, job: LightningJob) -> None:
        self._job = job
        self.data = TrainingData(job)
        self._loaded: _Loaded | None = None
        #: Outside the training loop, the record for a checkpoint: the one that was loaded, or the one at the end.
        self._standing_record: RunRecord | None = None
        #: The number of batches at the epoch's last update, and the generators' states just before the next batch.
        self._at_update: tuple[int, randomness.States] | None = None

    @overrides
    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[run_record.KEY] = self._standing_record or self._record_with_position(trainer)

    @overrides
    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            self._standing_record = None
            return
        record = run_record.read(checkpoint)
        position = record.get("position") if record else None
        progress = fit_loop.SavedProgress(
            checkpoint,
            is_data_exhausted=bool(position and position["is_data_exhausted"]),
            is_validation_due=bool(position and position.get("still_due") == "validation"),
        )
        accumulation = record["accumulation"] if record else trainer.accumulate_grad_batches
        if not progress.is_mid_epoch:
            progress.go_back_to(0)
        elif position is not None:
            progress.go_back_to(position["batches"])
        elif progress.loader_states:  # they are from the checkpoint's own batch
            self.data.warn_of_lost_gradients(progress.batches % accumulation)
            progress.go_back_to(progress.batches)
        else:
            progress.go_back_to(progress.batches - progress.batches % accumulation)
        self._loaded = _Loaded(progress, record)
        self._standing_record = record

    def track_loaders(self, trainer: Trainer) -> None:
        """Called when the Trainer has made its loaders, which ``estimated_stepping_batches`` has it do early."""
        self.data.track(trainer)
        if self._loaded is not None:
            self.data.hold_back()

    @overrides
    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._standing_record = None
        if self._loaded is None:
            return
        progress = self._loaded.progress
        saved = self._loaded.record
        fit_loop.stop_restarting(trainer, progress.is_validated)
        if saved is not None:
            has_scheduler = any(hasattr(callback, "get_accumulate_grad_batches") for callback in _callbacks(trainer))
            if has_scheduler and progress.is_mid_epoch:  # it sets the accumulation only when an epoch starts
                replace(trainer, "accumulate_grad_batches", saved["accumulation"])
            self._require_same_job(trainer, saved, warns_of_batch=not has_scheduler)
            if progress.owes_plateau_step and "position" in saved:
                _step_plateau_schedulers(trainer, progress.epoch, saved["position"]["metrics"])
        if not progress.is_mid_epoch:
            self.data.resume_between_epochs(saved, progress.loader_states, trainer.global_rank)
            self.data.restore_generators(saved, trainer.global_rank)

    def _require_same_job(self, trainer: Trainer, saved: RunRecord, warns_of_batch: bool) -> None:
        current = self._record_of(trainer)
        is_by_name = _layout_of(trainer).restores_state_by_name
        run_record.require_all_groups(saved, current)
        if trainer.lr_scheduler_configs or not is_by_name:
            run_record.require_same_parameter_order(saved, current, is_by_name)
        if warns_of_batch:
            run_record.warn_of_another_global_batch(saved, current, trainer.is_global_zero)

    def start_epoch(self, trainer: Trainer, fetcher: Any) -> None:
        """Called before each epoch's first batch."""
        loaded = self._loaded
        self._loaded = None
        if loaded is None or not (loaded.progress.is_mid_epoch or loaded.progress.is_ending):
            self.data.start_epoch(trainer, fetcher, is_resumed=loaded is not None)
        elif loaded.progress.is_ending:
            fit_loop.continue_epoch(trainer, fetcher, loaded.progress.unvalidated_batches, is_ending=True)
        else:
            current = self._record_of(trainer)
            progress = loaded.progress
            with self._job.activity("loading"):
                self.data.resume_within_epoch(
                    trainer, fetcher, progress.batches, loaded.record or current, current, progress.loader_states
                )
        self._at_update = (fit_loop.batches_processed(trainer), self.data.generators.capture())
        position = loaded.record.get("position") if loaded and loaded.record else None
        if position is not None and "still_due" in position:
            metrics = {name: torch.tensor(value) for name, value in position["metrics"].items()}
            trainer.callback_metrics.update(metrics)
            fit_loop.finish_batch(trainer, fetcher, validates=position["still_due"] == "validation")

    @overrides
    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *details: Any) -> None:
        batches = details[-1] + 1
        accumulation = trainer.accumulate_grad_batches
        if batches % accumulation:
            return
        for loader in self.data.loaders:
            loader.forget_before(batches)
        # A checkpoint may come in the next window, or after the validation that Lightning adds when it stops.
        if accumulation > 1 or trainer.should_stop:
            self._at_update = (batches, self.data.generators.capture())

    @overrides
    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        is_at_update = self._at_update is not None and self._at_update[0] == fit_loop.batches_processed(trainer)
        if is_at_update and not trainer.should_stop:
            self._at_update = (fit_loop.batches_processed(trainer), self.data.generators.capture())

    @overrides
    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Gather the position now, since the loaders are gone once ``fit()`` has returned."""
        self._standing_record = self._record_with_position(trainer)

    @overrides
    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._standing_record = None

    @overrides
    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.data.release(trainer)
        self._loaded = None
        self._at_update = None

    @overrides
    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        try:
            if self._standing_record is None and self._at_update is not None:
                self._standing_record = self._record_with_position(trainer)
        finally:
            self.teardown(trainer, module, "fit")

    def _record_of(self, trainer: Trainer) -> RunRecord:
        layout = _layout_of(trainer)
        micro_size = getattr(trainer.train_dataloader, "batch_size", None) or layout.plan.batch.micro_size
        groups = {str(index): layout.group_members(optimizer) for index, optimizer in enumerate(trainer.optimizers)}
        return run_record.make(micro_size, trainer.accumulate_grad_batches, layout.data_ranks, groups)

    def _record_with_position(self, trainer: Trainer) -> RunRecord:
        """It is a collective, except after an exception, which may have struck only this rank."""
        record = self._record_of(trainer)
        if self._at_update is None:  # training has not begun
            return record
        processed = fit_loop.batches_processed(trainer)
        is_exhausted = fit_loop.has_run_out(trainer)
        is_all_trained = is_exhausted or (trainer.is_last_batch and processed > trainer.fit_loop.batch_idx)
        batches = processed if is_all_trained else self.data.start_of_window(processed, trainer.accumulate_grad_batches)
        noted_batches, generators = self._at_update
        if is_all_trained or noted_batches != batches or (batches == processed and not trainer.should_stop):
            generators = self.data.generators.capture()
        own = self.data.own_position(batches, generators)
        ranks = {trainer.global_rank: own}
        if not trainer.interrupted:
            everyones = self._job.all_gather(own)
            if trainer.is_global_zero:  # at ZeRO stage 3 each rank writes a record, and reads that one
                ranks = dict(enumerate(map(_interned, everyones)))
        position = Position(
            batches=batches,
            is_data_exhausted=is_exhausted,
            metrics=self._plateau_metrics(trainer),
            world_size=trainer.world_size,
            model_parallel=self._job.plan.parallel.model_parallel,
            ranks=ranks,
        )
        if batches == processed:
            if fit_loop.is_ending_a_batch(trainer) or (trainer.validating and trainer.interrupted):
                position["still_due"] = "validation"
            elif trainer.validating and not is_all_trained:
                position["still_due"] = "schedulers"
        record["position"] = position
        return record

    def _plateau_metrics(self, trainer: Trainer) -> dict[str, float]:
        """The means over the ranks of the metrics that a ``ReduceLROnPlateau`` waits for."""
        names = [config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
        own = {str(name): float(trainer.callback_metrics[name]) for name in names if name in trainer.callback_metrics}
        if not own or trainer.interrupted:
            return own
        totals = self._job.sum_over_ranks(list(own.values()))
        return {name: total / trainer.world_size for name, total in zip(own, totals, strict=True)}


def _step_plateau_schedulers(trainer: Trainer, epochs: int, metrics: dict[str, float]) -> None:
    """ModelCheckpoint saves an epoch before these schedulers have seen its result."""
    if not trainer.lightning_module.automatic_optimization:
        return
    for config in trainer.lr_scheduler_configs:
        is_due = config.reduce_on_plateau and config.interval == "epoch" and epochs % config.frequency == 0
        if is_due and config.monitor in metrics:
            trainer.lightning_module.lr_scheduler_step(config.scheduler, metrics[config.monitor])


def _interned(position: RankPosition) -> RankPosition:
    """Ranks that were seeded alike have equal states, which a checkpoint holds once if they are one object."""
    bookmarks = filter(None, position["loaders"])
    for states in (position["generators"], *(states for bookmark in bookmarks for states in bookmark["generators"])):
        states.update({name: sys.intern(text) for name, text in states.items()})
    return position


def _callbacks(trainer: Trainer) -> list[object]:
    return list(trainer.callbacks)  # type: ignore[attr-defined]


def _layout_of(trainer: Trainer) -> Layout:
    return cast("Layout", trainer.strategy)
