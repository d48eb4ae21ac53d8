"""The methods of a Backend that save, load and export its state."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

from distcore.training.checkpoint.exporting import Export
from distcore.training.checkpoint.files import NewSave, OpenSave
from distcore.training.pickles import DataUnpickler
from distcore.training.together import Ranks
from distcore.training.workers import Workers


class CheckpointHooks(ABC):
    """A base of ``Backend``. Every rank calls each method."""

    #: The name of the backend whose format this one shares, if that is another's.
    checkpoint_format: ClassVar[str | None] = None
    #: Reads a pickle that may hold the framework's tensors, and runs no stored code.
    unpickler: ClassVar[type[DataUnpickler]] = DataUnpickler
    #: How the names of exported files end, so that ``load`` does not take their folder for an empty one.
    export_suffixes: ClassVar[tuple[str, ...]] = (".safetensors",)

    strategy: Workers
    model: Any
    optimizers: list[Any]
    schedulers: list[Any]

    @abstractmethod
    def warn_once(self, message: str) -> None: ...

    def handling_state(self) -> AbstractContextManager[object]:
        """Surrounds a save, a load, an export and ``full_state``, to leave any mode of the script's that harms them."""
        return nullcontext()

    @abstractmethod
    def save_state(self, save: NewSave) -> None:
        """Add this rank's files of the model, the optimizer and any loss scale. A failure is raised on every rank."""

    def background_ranks(self) -> Ranks | None:
        """The ranks, over a group that training does not use; None if the backend cannot save in the background."""
        return None

    @abstractmethod
    def load_state(self, save: OpenSave) -> None:
        """Read back what ``save_state`` wrote, on any layout; or refuse on every rank, before anything is changed."""

    def model_name(self) -> str:
        """What ``distcore checkpoint show`` calls the model."""
        return type(self.model).__name__

    def non_finite_weights(self) -> Collection[str]:
        """The names of the parameters in which this rank holds a NaN or an infinity. It is no collective."""
        return ()

    def optimizer_settings(self) -> Mapping[str, object]:
        """The learning rate, weight decay and the like, as JSON's types, under the names that a message should use.

        It is called once, after ``build``. A script that has changed one of them since a save cannot resume from it.
        """
        return {}

    def scheduler_state(self) -> object:
        """What to save of ``schedulers``, of which there is at least one."""
        states = [scheduler.state_dict() for scheduler in self.schedulers]
        return states if len(states) > 1 else states[0]

    def restore_scheduler(self, state: Any) -> None:
        """Restore what ``scheduler_state`` returned. It is called after ``load_state``."""
        states = state if len(self.schedulers) > 1 else [state]
        for scheduler, saved in zip(self.schedulers, states, strict=True):
            scheduler.load_state_dict(saved)

    def write_record(self, record: Mapping[str, object], file: BinaryIO) -> None:
        """Serialise a rank's small state, which includes the script's ``extra`` and so may hold tensors."""
        pickle.dump(record, file)

    def read_record(self, file: BinaryIO, unpickler: type[pickle.Unpickler]) -> dict[str, Any]:
        """Read what ``write_record`` wrote, with ``unpickler``."""
        return dict(unpickler(file).load())

    @abstractmethod
    def full_state(self) -> dict[str, Any]:
        """The whole model's state on the CPU under its own names, on the main rank; empty on the others."""

    @abstractmethod
    def export_weights(self, export: Export) -> Path:
        """On the main rank, write the weights at ``export.path`` for use without distcore, and return their file.

        A failure must be raised on every rank. What the other ranks return is not used.
        """
