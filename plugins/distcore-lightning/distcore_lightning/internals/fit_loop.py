"""The private parts of a Trainer's training loop: its counters, its loaders, and the moment before each epoch's data.

After a checkpoint, Lightning works out where it was from its counters, and which steps to skip from a ``restarting``
flag. Here the counters are put in one of two plain forms instead, and the flag is cleared.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from distcore_lightning.internals import replace, require

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class SavedProgress:
    """The position of the training loop in a Trainer's checkpoint.

    Args:
        checkpoint: The checkpoint, which is changed in place.
        is_data_exhausted: Whether the epoch's data had run out, which Lightning misses if a length was too large.
        is_validation_due: Whether the last batch's validation, if it has one, had yet to run.
    """

    def __init__(self, checkpoint: Mapping[str, Any], is_data_exhausted: bool, is_validation_due: bool) -> None:
        loop = checkpoint["loops"]["fit_loop"]
        self._epochs = loop["epoch_progress"]
        self._batches = loop["epoch_loop.batch_progress"]
        epochs = self._epochs["current"]
        batches = self._batches["current"]
        is_open = epochs["started"] > epochs["processed"]
        is_all_read = is_data_exhausted or (self._batches["is_last_batch"] and batches["processed"] == batches["ready"])
        # When max_steps or should_stop ends a fit, Lightning counts the unfinished epoch as done.
        is_cut_short = not is_open and not is_all_read and batches["processed"] > 0
        #: Whether some of the epoch's batches are still to come.
        self.is_mid_epoch: bool = is_cut_short or (is_open and not is_all_read)
        is_batch_over = batches["completed"] == batches["processed"]
        #: Whether the epoch was trained, and the hooks at its end are still to come.
        self.is_ending: bool = is_open and is_all_read and (is_batch_over or is_validation_due)
        #: Whether such an epoch was validated too.
        self.is_validated: bool = self.is_ending and not is_validation_due
        #: The batches of an ending epoch that is yet to be validated. Lightning tells by them whether that is due.
        self.unvalidated_batches: int = batches["processed"] if self.is_ending and is_validation_due else 0
        #: Whether the epoch was validated, but the schedulers that wait for the result have not been stepped.
        self.owes_plateau_step: bool = self.is_validated or (
            not is_open and is_all_read and epochs["completed"] < epochs["processed"]
        )
        #: The epoch whose data is read next.
        self.epoch: int = epochs["processed"]
        if is_cut_short:
            self.epoch -= 1
        elif is_open and is_all_read:
            self.epoch += 1
        #: How many of that epoch's batches were read.
        self.batches: int = batches["processed"] if self.is_mid_epoch else 0
        #: Rank 0's states of the loaders that have one. Lightning would load them on every rank.
        self.loader_states: list[Any] = loop["state_dict"].get("combined_loader", [])

    def go_back_to(self, batches: int) -> None:
        """Write the counters of a loop that has just completed this many batches of ``epoch``."""
        total = self._batches["total"]["processed"] - (self.batches - batches)
        self.batches = batches
        self._batches["total"].update(dict.fromkeys(self._batches["total"], total))
        if self.is_ending:
            return
        self._batches["current"].update(dict.fromkeys(self._batches["current"], batches))
        self._batches["is_last_batch"] = False
        started = self.epoch + 1 if self.is_mid_epoch else self.epoch
        for counters in (self._epochs["current"], self._epochs["total"]):
            counters.update(ready=started, started=started, processed=self.epoch, completed=self.epoch)


def batches_processed(trainer: Trainer) -> int:
    """How many of this epoch's batches have been through ``training_step``."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.processed)  # type: ignore[attr-defined]


def has_run_out(trainer: Trainer) -> bool:
    """Whether the epoch has ended because the data did, although its length promised more."""
    fetcher = trainer.fit_loop._data_fetcher
    is_short = fetcher is not None and fetcher.done and fetcher.length is not None and fetcher.fetched < fetcher.length
    return is_short and batches_processed(trainer) > 0


def is_ending_a_batch(trainer: Trainer) -> bool:
    """Whether a batch has been trained on, and the hooks at its end are running."""
    batches = trainer.fit_loop.epoch_loop.batch_progress.current
    return bool(batches.completed < batches.processed)  # type: ignore[attr-defined]


def is_last_validation_batch(trainer: Trainer) -> bool:
    return bool(trainer.fit_loop.epoch_loop.val_loop.batch_progress.is_last_batch)


def is_read_by_script(fetcher: object) -> bool:
    """Whether ``training_step`` takes ``dataloader_iter``, from which it may read any number of batches."""
    return hasattr(fetcher, "iterator_wrapper")


def finish_batch(trainer: Trainer, fetcher: Any, validates: bool) -> None:
    """Do what follows a batch: validate if that is due, and step the schedulers that wait for a metric."""
    epoch_loop = trainer.fit_loop.epoch_loop
    if not validates:
        epoch_loop.update_lr_schedulers("step", update_plateau_schedulers=True)
        return
    logged_step = epoch_loop._batches_that_stepped
    replace(epoch_loop, "_batches_that_stepped", logged_step - 1)  # Lightning counts the batch only afterwards
    epoch_loop.on_advance_end(fetcher)
    replace(epoch_loop, "_batches_that_stepped", logged_step)


def stop_restarting(trainer: Trainer, is_validated: bool) -> None:
    """Have a resumed loop run like any other. Call it when training starts."""
    fit_loop = trainer.fit_loop
    epoch_loop = fit_loop.epoch_loop
    replace(fit_loop, "_restarting", is_validated)  # if set, the loop does not look for the validation's result
    replace(epoch_loop, "_restarting", False)
    replace(epoch_loop.val_loop, "_restarting", False)
    is_automatic = trainer.lightning_module.automatic_optimization
    logged_step = trainer.global_step if is_automatic else epoch_loop.batch_progress.total.completed
    replace(epoch_loop, "_batches_that_stepped", logged_step)


def intercept(
    trainer: Trainer,
    *,
    before_first_read: Callable[[], None],
    start_epoch: Callable[[Any], None],
    read_monitor: Callable[[str], object],
) -> None:
    """Replace three methods of the loop.

    Args:
        trainer: The Trainer.
        before_first_read: Called when the loaders have been made, in place of giving them their saved states.
        start_epoch: Called with the data fetcher before an epoch's first batch. It must call ``start_epoch``.
        read_monitor: Returns the metric of this name for a ``ReduceLROnPlateau``.
    """
    replace(trainer.fit_loop, "_load_combined_loader_states", before_first_read)
    replace(trainer.fit_loop.epoch_loop, "on_run_start", start_epoch)
    replace(trainer.fit_loop.epoch_loop, "_get_monitor_value", read_monitor)


def start_epoch(trainer: Trainer, fetcher: Any) -> None:
    """Lightning's own start of an epoch, in which it begins to read the loaders again."""
    epoch_loop = trainer.fit_loop.epoch_loop
    type(epoch_loop).on_run_start(epoch_loop, fetcher)


def continue_epoch(trainer: Trainer, fetcher: Any, batches: int, is_ending: bool = False) -> None:
    """Start an epoch after this many batches, from a fetcher that is already in place."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for name in ("ready", "started", "processed", "completed"):
        replace(epoch_loop.batch_progress.current, name, batches)
    replace(epoch_loop.batch_progress, "is_last_batch", is_ending)
    replace(epoch_loop, "_restarting", True)  # so that it does not begin the loaders again
    start_epoch(trainer, fetcher)
    replace(epoch_loop, "_restarting", False)


def train_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def read_through(trainer: Trainer, loaders: Sequence[object], proxies: Sequence[object]) -> None:
    """Have the loop read from ``proxies``, while ``trainer.train_dataloader`` goes on showing ``loaders``."""
    combined = trainer.fit_loop._combined_loader
    if combined is not None:
        replace(combined, "flattened", list(loaders))
        replace(combined, "_flattened", list(proxies))


class LoaderProxy:
    """Stands in for a loader where the Trainer measures it, sets its sampler's epoch, saves it or ends its workers."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        for name in ("sampler", "batch_sampler", "dataset", "state_dict", "load_state_dict"):
            if hasattr(loader, name):
                setattr(self, name, getattr(loader, name))

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def _iterator(self) -> object:
        return self.loader._iterator

    @_iterator.setter
    def _iterator(self, iterator: object) -> None:
        self.loader._iterator = iterator


def parts_of(loader: object) -> Iterator[object]:
    """A loader, its dataset and its samplers, with the one that Lightning's ``DistributedSamplerWrapper`` hides."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    yield from (loader, getattr(loader, "dataset", None), batch_sampler)
    for sampler in (getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)):
        yield sampler
        yield getattr(getattr(sampler, "dataset", None), "_sampler", None)


def has_last_checkpoint(trainer: Trainer) -> bool:
    """Whether Lightning would find something for ``ckpt_path="last"``."""
    callback: Any = trainer.checkpoint_callback
    if not hasattr(callback, "CHECKPOINT_NAME_LAST"):  # there is none, or it is not a ModelCheckpoint
        return False
    require(callback, "_find_last_checkpoints")
    return bool(callback._find_last_checkpoints(trainer))
