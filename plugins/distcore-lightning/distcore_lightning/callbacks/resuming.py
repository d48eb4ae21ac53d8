"""Make a resumed Trainer continue exactly as the interrupted one would have.

In the middle of an epoch, Lightning resumes its count of batches but reads the data from the start, and it loses the
gradients of an unfinished accumulation window.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset

import distcore
from distcore_lightning import internals
from distcore_lightning.callbacks import run_record

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer
    from torch.utils.data import BatchSampler

    from distcore_lightning.strategies.trainer import TrainerLoop


class _SkippingSampler:
    """A loader's sampler without its first ``count`` batches, whose samples are therefore never loaded."""

    def __init__(self, sampler: BatchSampler, count: int) -> None:
        self.original = sampler
        self.count = count

    def __iter__(self) -> Iterator[object]:
        return itertools.islice(self.original, self.count, None)

    def __len__(self) -> int:
        return len(self.original)


class Resuming(internals.Mixin):
    """A callback that records the job in each checkpoint, and positions the data when training resumes."""

    def __init__(self) -> None:
        self._saved: run_record.RunRecord | None = None
        #: Until training starts, the epoch that it resumes and the number of that epoch's batches to skip.
        self._position: tuple[int, int] | None = None
        self._skipping: list[tuple[DataLoader[object], str, _SkippingSampler]] = []

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[run_record.KEY] = _record_of(trainer)

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        self._saved = run_record.read(checkpoint)
        progress = internals.SavedProgress(checkpoint)
        if progress.has_loader_state:
            accumulation = self._saved["accumulation"] if self._saved else trainer.accumulate_grad_batches
            if lost := progress.batches % accumulation:
                message = f"the checkpoint lacks the gradients of the {lost} batches since the last update"
                warnings.warn(f"{message}; save right after an update", distcore.DistcoreWarning, stacklevel=2)
            return
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if not any(hasattr(callback, "get_accumulate_grad_batches") for callback in callbacks):
            # Go back to the last update, and count its position in this job's windows, which may have another length.
            accumulation = trainer.accumulate_grad_batches
            updates = progress.batches // (self._saved["accumulation"] if self._saved else accumulation)
            progress.move_to(updates * accumulation)
        self._position = progress.epoch, progress.batches

    def position_loader(self, loader: object) -> None:
        """Skip the batches that were trained on. Call it before Lightning iterates, since workers read ahead."""
        if self._position is None or not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return
        epoch, batches = self._position
        for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        original = getattr(loader, attribute)
        if batches and hasattr(original, "__len__") and len(original):
            skipping = _SkippingSampler(original, batches % len(original))  # with several loaders, short ones cycle
            vars(loader)[attribute] = skipping  # DataLoader refuses a plain assignment
            self._skipping.append((loader, attribute, skipping))
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        saved = self._saved
        self._finish()
        if saved is not None:
            strategy = _strategy_of(trainer)
            current = _record_of(trainer)
            run_record.require_all_groups(saved, current)
            if trainer.lr_scheduler_configs or not strategy.restores_state_by_name:
                run_record.require_same_parameter_order(saved, current, strategy.restores_state_by_name)
            run_record.warn_of_another_global_batch(saved, current, trainer.is_global_zero)

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._finish()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._finish()

    def _finish(self) -> None:
        for loader, attribute, skipping in self._skipping:
            vars(loader)[attribute] = skipping.original
            skipping.count = 0  # persistent workers' iterator keeps using it in later epochs
        self._saved = None
        self._position = None
        self._skipping = []


def _strategy_of(trainer: Trainer) -> TrainerLoop:
    return trainer.strategy  # type: ignore[return-value]


def _record_of(trainer: Trainer) -> run_record.RunRecord:
    strategy = _strategy_of(trainer)
    micro_size = getattr(trainer.train_dataloader, "batch_size", None) or strategy.plan.batch.micro_size
    groups = {str(index): strategy.group_members(each) for index, each in enumerate(trainer.optimizers)}
    return run_record.make(micro_size, trainer.accumulate_grad_batches, strategy.data_ranks, groups)
