"""A Trainer's position in its training data, on every rank, and going back to it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sized
from typing import TYPE_CHECKING, Any

import torch

import distcore
from distcore_lightning.internals import fit_loop
from distcore_lightning.job import LightningJob
from distcore_lightning.run_record import Bookmark, Position, RankPosition, RunRecord
from distcore_lightning.trainer import loaders, randomness
from distcore_lightning.trainer.loaders import IndexedLoader, StatefulLoader, TrackedLoader

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class TrainingData:
    """The loaders that a Trainer is training on."""

    def __init__(self, job: LightningJob) -> None:
        self._job = job
        #: Whether a resume is refused if it would repeat or lose samples. Otherwise it warns.
        self.is_exact = True
        self.loaders: list[TrackedLoader] = []
        self.generators = randomness.Generators(torch.device("cpu"))
        #: The batch at which this job began the epoch. With another global batch, it may be inside a window.
        self._first_batch = 0

    def track(self, trainer: Trainer) -> None:
        """Have the Trainer read its new loaders through ours."""
        given = fit_loop.train_loaders(trainer)
        originals = [loader.loader if isinstance(loader, TrackedLoader) else loader for loader in given]
        found = [getattr(part, "generator", None) for loader in originals for part in fit_loop.parts_of(loader)]
        own = {id(generator): generator for generator in found if isinstance(generator, torch.Generator)}
        self.generators = randomness.Generators(trainer.strategy.root_device, list(own.values()))
        is_needed_later = functools.partial(_is_needed_later, trainer, all(map(_has_length, originals)))
        self.loaders = [loaders.track(loader, self.generators, is_needed_later) for loader in originals]
        self._first_batch = 0
        fit_loop.read_through(trainer, originals, self.loaders)

    def release(self, trainer: Trainer) -> None:
        originals = [loader.loader for loader in self.loaders]
        if originals:
            fit_loop.read_through(trainer, originals, originals)
        self.loaders = []

    def hold_back(self) -> None:
        """Keep Lightning's first read, whose batches a resumed job drops, from using up a stream or starting workers.

        Persistent workers do start, since they draw their seed only once in a run.
        """
        for loader in self.loaders:
            loader.is_held_back = not getattr(loader.loader, "persistent_workers", False)

    def start_epoch(self, trainer: Trainer, fetcher: Any, is_resumed: bool = False) -> None:
        self._first_batch = 0
        for loader in self.loaders:
            loader.is_new_epoch = True
            loader.is_held_back = False
        if is_resumed:
            iter(fetcher)
            fit_loop.continue_epoch(trainer, fetcher, 0)
        else:
            fit_loop.start_epoch(trainer, fetcher)
        for loader in self.loaders:
            loader.is_new_epoch = False

    def start_of_window(self, batch_index: int, accumulation: int) -> int:
        return max(batch_index - batch_index % accumulation, self._first_batch)

    def fullness(self) -> float:
        """The size of the batch that is being trained on, as a share of a whole one."""
        return self.loaders[0].fullness() if len(self.loaders) == 1 else 1.0

    def own_position(self, batches: int, generators: randomness.States) -> RankPosition:
        bookmarks = [loader.bookmark(batches) for loader in self.loaders]
        return RankPosition(generators=randomness.as_text(generators), loaders=list(bookmarks))

    def resume_between_epochs(self, saved: RunRecord | None, lightnings_states: list[Any], rank: int) -> None:
        """Give the loaders that have a state of their own the one that they ended the last epoch with."""
        position = saved.get("position") if saved else None
        if position is not None and not self._has_same_ranks(position):
            return
        for loader, bookmark in zip(self.loaders, self._bookmarks(position, lightnings_states, rank), strict=True):
            if isinstance(loader, StatefulLoader) and bookmark is not None:
                loader.load_finished_epoch(bookmark["state"])

    def resume_within_epoch(
        self, trainer: Trainer, fetcher: Any, batches: int, saved: RunRecord, current: RunRecord, states: list[Any]
    ) -> None:
        """Go on after the samples that ``batches`` of the saved job's batches held. It is a collective.

        Args:
            trainer: The Trainer.
            fetcher: Its data fetcher.
            batches: The number of the epoch's batches that each of the saved job's ranks had trained on.
            saved: The saved job's record.
            current: This job's.
            states: The loaders' states that Lightning itself has saved, which are rank 0's.
        """
        position = saved.get("position")
        before, now = _samples_per_batch(saved, current)
        is_same_split = before == now and saved["data_ranks"] == current["data_ranks"]
        bookmarks = self._bookmarks(position, states, trainer.global_rank)
        self._first_batch = batches * before // now
        checksums = []
        for loader, bookmark in zip(self.loaders, bookmarks, strict=True):
            if bookmark is not None and position is not None:
                offset = bookmark["offset"] * before // now
            elif _has_length(loader) and len(loader):
                offset = self._first_batch % len(loader)  # with several loaders, a short one cycles
            else:
                offset = self._first_batch
            checksums.append(loader.put_at(self._first_batch, offset, bookmark))
        iter(fetcher)  # without a length it reads a batch ahead, as the saved job did before its checkpoint
        self.restore_generators(saved, trainer.global_rank)
        fit_loop.continue_epoch(trainer, fetcher, self._first_batch)
        if not batches:
            return
        if fit_loop.is_read_by_script(fetcher):
            self._refuse("it is not known how many batches training_step had read from dataloader_iter")
        elif position is None or (len(position["ranks"]) < position["world_size"] and not is_same_split):
            self._warn_unless_order_is_fixed()
        elif not is_same_split and not all(isinstance(loader, IndexedLoader) for loader in self.loaders):
            self._refuse("only an indexed dataset can be divided among other ranks or into other batches")
        elif batches * before % now:
            self._warn(f"the {batches * before % now} samples before the checkpoint are trained on again")
        elif not self._read_the_same(position, checksums, is_same_split, trainer.global_rank):
            self._refuse("the loader does not give the batches that it gave before the checkpoint")

    def restore_generators(self, saved: RunRecord | None, rank: int) -> None:
        position = saved.get("position") if saved else None
        if position is None:
            return
        ranks = position["ranks"]
        if self._has_same_ranks(position) and rank in ranks:
            self.generators.restore(ranks[rank]["generators"])
        elif len(ranks) == position["world_size"]:
            first = ranks[0]["generators"]
            if all(other["generators"] == first for other in ranks.values()):  # new ranks are then seeded alike too
                self.generators.restore(first)

    def _has_same_ranks(self, position: Position) -> bool:
        return position["world_size"] == self._job.plan.world_size

    def _bookmarks(self, position: Position | None, lightnings_states: list[Any], rank: int) -> list[Bookmark | None]:
        """This rank's bookmarks, or else rank 0's, from which a sampler at least draws the same order."""
        if position is not None:
            ranks = position["ranks"]
            theirs = ranks[rank] if self._has_same_ranks(position) and rank in ranks else ranks[min(ranks)]
            if len(theirs["loaders"]) == len(self.loaders):
                return [_if_suited(*pair) for pair in zip(theirs["loaders"], self.loaders, strict=True)]
        states = iter(lightnings_states)
        bookmarks: list[Bookmark | None] = []
        for loader in self.loaders:
            state = next(states, None) if isinstance(loader, StatefulLoader) else None
            bookmarks.append(None if state is None else Bookmark(offset=0, checksum=0, generators=[], state=state))
        return bookmarks

    def _read_the_same(self, position: Position, checksums: list[int], is_same_split: bool, rank: int) -> bool:
        """Whether the skipped batches are those that the saved job trained on. It is a collective."""
        ranks = position["ranks"]
        if is_same_split and self._has_same_ranks(position):
            # After an exception, the checkpoint has only the position of the rank that wrote it.
            is_same = rank not in ranks or checksums == _checksums_in(ranks[rank])
            return all(self._job.all_gather(is_same))
        saved = [sum(column) for column in zip(*map(_checksums_in, ranks.values()), strict=True)]
        current = [sum(column) for column in zip(*self._job.all_gather(checksums), strict=True)]
        # The ranks of a tensor-parallel group read the same samples.
        copies = self._job.plan.parallel.model_parallel
        return [total * copies for total in saved] == [total * position["model_parallel"] for total in current]

    def warn_of_lost_gradients(self, batches: int) -> None:
        if batches:
            self._warn(f"the checkpoint lacks the gradients of the {batches} batches since the last update")

    def _warn_unless_order_is_fixed(self) -> None:
        if not all(loader.has_fixed_order() for loader in self.loaders):
            self._warn(
                "this checkpoint does not say which samples its last epoch had read, and this loader's order may be "
                "random, so that epoch may repeat some samples and miss others"
            )

    def _refuse(self, problem: str) -> None:
        message = f"{problem}, so the rest of the epoch would repeat some samples and miss others"
        if self.is_exact:
            raise distcore.DistcoreError(
                f"{message}; resume with the same data, ranks and batch size, give the loader state_dict() and "
                "load_state_dict(), or accept it with trainer_kwargs(exact_resume=False)"
            )
        self._warn(message)

    def _warn(self, message: str) -> None:
        if self._job.is_main:
            warnings.warn(message, distcore.DistcoreWarning, stacklevel=3)


def _if_suited(bookmark: Bookmark | None, loader: TrackedLoader) -> Bookmark | None:
    """A loader that has gained a state of its own since the checkpoint has none to load."""
    if bookmark is not None and isinstance(loader, StatefulLoader) and bookmark["state"] is None:
        return None
    return bookmark


def _checksums_in(position: RankPosition) -> list[int]:
    return [bookmark["checksum"] if bookmark else -1 for bookmark in position["loaders"]]


def _samples_per_batch(saved: RunRecord, current: RunRecord) -> tuple[int, int]:
    """The samples in one batch of every data rank, before and now. Where a size is unknown, it has not changed."""
    if saved["micro_size"] and current["micro_size"]:
        return saved["micro_size"] * saved["data_ranks"], current["micro_size"] * current["data_ranks"]
    return saved["data_ranks"], current["data_ranks"]


def _has_length(loader: Sized) -> bool:
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return False
    return True


def _is_needed_later(trainer: Trainer, has_length: bool, batches: int) -> bool:
    """A checkpoint holds the position of the last update, and Lightning reads one batch ahead without a length."""
    accumulation = trainer.accumulate_grad_batches
    return batches % accumulation == 0 and (accumulation > 1 or not has_length)
