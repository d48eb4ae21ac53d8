"""Write and open the one format of the backends on PyTorch: torch's distributed checkpoint, by parameter name.

::

    .metadata, __RANK_0.distcp   the tensors, as ``model/NAME`` and ``optimizer/NAME/ENTRY``
    values.pickle                everything else: the groups, the loss scale, a Transformers model's configs
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import distcore
from distcore_torch.checkpoint import changes, export, groups, optimizers
from distcore_torch.checkpoint.chunks import Sharded, chunks_of, is_sharded
from distcore_torch.checkpoint.collecting import collecting
from distcore_torch.checkpoint.frozen import FrozenWeights
from distcore_torch.checkpoint.optimizers import Names
from distcore_torch.checkpoint.saved import Contents, SavedFiles, SavedState
from distcore_torch.checkpoint.state import VALUES, TrainingState, first_names, optimizer_prefix
from distcore_torch.checkpoint.writing import BackgroundRanks, Writer
from distcore_torch.dtensors import is_dtensor
from distcore_torch.huggingface import recipe
from distcore_torch.origins import Origins
from distcore_torch.strategy.group import ProcessGroupStrategy


class Checkpointer:
    """A Backend's ``checkpointer``."""

    def __init__(self, backend: distcore.Backend[nn.Module, Any, Any], strategy: ProcessGroupStrategy) -> None:
        self._backend = backend
        self._strategy = strategy
        self._writer = Writer(strategy)
        self.origins = Origins(strategy, backend.has_values)
        self._frozen = FrozenWeights(strategy, self.origins.stored)
        self._starts: dict[str, list[Any]] = {"optimizers": [], "schedulers": []}
        self._opened: SavedState | None = None

    def note_settings(self) -> None:
        """Remember what the script has given its optimizers and schedulers, before training moves any of it."""
        self._starts = {
            "optimizers": [
                changes.snapshot([groups.settings(group) for group in optimizer.param_groups])
                for optimizer in self._backend.optimizers
            ],
            "schedulers": [
                changes.snapshot(scheduler.state_dict()) if hasattr(scheduler, "state_dict") else None
                for scheduler in self._backend.schedulers
            ],
        }

    @functools.cached_property
    def background_ranks(self) -> BackgroundRanks:
        return BackgroundRanks(self._strategy)

    def write(self, save: distcore.NewSave, state: TrainingState) -> None:
        """Add this rank's share of the state to ``save``. It is a collective."""
        model = self._backend.model
        frozen = self._frozen.find(model, state.weights)
        values: dict[str, Any] = {"frozen": frozen, "loss_scale": state.loss_scale}
        with self._backend.together("save the model and optimizer"):
            flat = {f"model/{name}": value for name, value in state.weights.items() if name not in frozen["tensors"]}
            own_states = [self._flatten_optimizer(state, index, flat) for index in range(len(state.optimizers))]
            tensors = {key: value for key, value in flat.items() if is_sharded(value)}
            objects = {key: _packed(save, value) for key, value in flat.items() if key not in tensors}
            if self._strategy.is_main:
                values |= self._describe(save, state, own_states)

        def write_values(notes: Sequence[tuple[dict[str, object], list[Any]]]) -> None:
            values["objects"] = {key: value for by_key, _ in reversed(notes) for key, value in by_key.items()}
            for index, optimizer in enumerate(values["optimizers"]):
                by_rank = [members[index] for _, members in notes]
                if optimizer["own"] is not None and any(members != by_rank[0] for members in by_rank):
                    raise distcore.DistcoreError(optimizers.DIVIDED_OWN_STATE)
                optimizer["members"] = [sorted(set().union(*shares)) for shares in zip(*by_rank, strict=True)]
            save.add_file(VALUES, [pickle.dumps(values)])

        members = [list(map(list, optimizer.members)) for optimizer in state.optimizers]
        self._writer.write(save, tensors, (objects, members), write_values)

    def _flatten_optimizer(self, state: TrainingState, index: int, flat: dict[str, Any]) -> Any:
        """Add an optimizer's entries to ``flat``, and return what else it keeps, or None."""
        optimizer = state.optimizers[index]
        prefix = optimizer_prefix(index)
        for name, entries in optimizer.state.items():
            for key, value in entries.items():
                is_factored = is_dtensor(value) and name in state.weights and value.shape != state.weights[name].shape
                flat[f"{'factored/' if is_factored else prefix}{name}/{key}"] = value
        if not optimizer.own:
            return None
        return optimizers.take_tensors(
            optimizer.own, f"own-{index}", dict(self._backend.model.named_parameters()), flat
        )

    def _describe(self, save: distcore.NewSave, state: TrainingState, own_states: Sequence[Any]) -> dict[str, Any]:
        """What only the main rank saves."""
        starts = dict(enumerate(self._starts["optimizers"]))
        return {
            "optimizers": [
                {
                    "groups": save.pickle([dict(group) for group in optimizer.groups]),
                    "start": starts.get(index),
                    "own": _packed(save, own_states[index]),
                }
                for index, optimizer in enumerate(state.optimizers)
            ],
            "scheduler_starts": self._starts["schedulers"],
            "private": save.pickle(dict(state.private)),
            "names": first_names(self._backend.model),
            "recipe": recipe.describe(self._backend.model),
        }

    def open(self, save: distcore.OpenSave, contents: Contents | None = None) -> SavedState:
        """Read a save's metadata, or take the ``contents`` of one in another format. It is no collective."""
        self._frozen.forget_comparisons()
        saved = SavedState(SavedFiles(save, self._frozen.sources, contents), self._backend, self._starts)
        self._opened = None if save.only_model else saved
        return saved

    def restore_schedulers(self, states: Sequence[Any]) -> None:
        """Restore each scheduler, in step with the groups of the save that has just been read."""
        opened = self._opened
        self._opened = None
        for index, (scheduler, state) in enumerate(zip(self._backend.schedulers, states, strict=True)):
            scheduler.load_state_dict(opened.scheduler_state(index, state) if opened else state)

    def restore(self, save: distcore.OpenSave, whole: Mapping[str, Any], own: Mapping[str, Any], names: Names) -> None:
        """Load a model whose optimizers are torch's own. It is a collective.

        ``whole`` is the model's state with each tied parameter once, and ``own`` the entries that this rank holds.
        """
        backend = self._backend
        wanted = [] if save.only_model else backend.optimizers
        by_rank = self._strategy.all_gather([optimizers.members_of(optimizer, names) for optimizer in wanted])
        with backend.together(f"load {save}"):
            saved = self.open(save)
            saved.require_model({name: value.shape if is_sharded(value) else None for name, value in whole.items()})
            restorations = [
                optimizers.Restoration(optimizer, names, saved, index, [members[index] for members in by_rank])
                for index, optimizer in enumerate(wanted)
            ]
        with backend.together(f"load {save}"):
            by_key = {key: tensor for restoration in restorations for key, tensor in restoration.by_key.items()}
            objects = saved.read(own, [restoration.state for restoration in restorations], by_key)
            if objects:
                backend.model.load_state_dict(objects, strict=False)
            for restoration in restorations:
                restoration.apply()
        if not save.only_model:
            backend.losses.scale.restore(saved.loss_scale)

    def export(self, destination: distcore.Export, weights: Mapping[str, Any]) -> Path:
        """Write the model of which this rank holds ``weights``. It is a collective."""
        model = self._backend.model
        written = destination.path
        action = f"export {destination.destination}"
        with self._backend.together(action), collecting(self._strategy, model, weights) as (outline, fetch):
            if self._strategy.is_main:
                export.refuse_to_replace(export.base_folders(self._strategy.models.by_number.values()), destination)
                written = export.write(model, outline, fetch, destination)
        return written


def _packed(save: distcore.NewSave, value: object) -> object:
    return value if value is None or type(value) in (bool, int, float, str) else save.pickle(value)


def non_finite(weights: Iterable[tuple[str, Sharded]]) -> list[str]:
    """The names of the tensors in whose local part there is a NaN or an infinity. It waits for a device once."""
    chunks = [
        (name, chunk)
        for name, value in weights
        for chunk in chunks_of(value).values()
        if type(chunk) is torch.Tensor and chunk.is_floating_point() and chunk.itemsize > 1 and not chunk.is_meta
    ]
    suspects = []
    for device in {chunk.device for _, chunk in chunks}:
        on_device = [(name, chunk) for name, chunk in chunks if chunk.device == device]
        is_finite = torch.stack([chunk.sum() for _, chunk in on_device]).isfinite().tolist()
        suspects += [pair for pair, is_fine in zip(on_device, is_finite, strict=True) if not is_fine]
    return sorted({name for name, chunk in suspects if not chunk.isfinite().all()})  # a sum may also overflow
