"""Read a save in the format that the backends on PyTorch share."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch

import distcore
from distcore_torch.checkpoint import changes, frozen, groups
from distcore_torch.checkpoint.chunks import Shape, Sharded, chunks_of, is_sharded
from distcore_torch.checkpoint.reading import Reader
from distcore_torch.checkpoint.state import VALUES, optimizer_prefix
from distcore_torch.checkpoint.writing import METADATA
from distcore_torch.stored import StoredTensor

if TYPE_CHECKING:
    from distcore_torch.huggingface.files import Checkpoint


class TensorSource(Protocol):
    """Stored tensors by key, as a ``Reader`` has them."""

    @property
    def tensors(self) -> Mapping[str, Any]:
        """For each key, something with a ``shape`` and a ``dtype``."""

    def read_into(self, targets: Mapping[str, Sharded]) -> None: ...


#: The tensors of a save in a backend's earlier format, and its values as ``older_values`` arranges them.
Contents = tuple[TensorSource, dict[str, Any]]


def older_values(
    objects: dict[str, Any], groups: object, members: object, loss_scale: tuple[float, int] | None
) -> dict[str, Any]:
    """What values.pickle would hold for a save from before version 3. ``groups`` is None if it has no optimizer."""
    optimizers = [] if groups is None else [{"groups": groups, "members": members, "start": None, "own": None}]
    return {
        "objects": objects,
        "optimizers": optimizers,
        "loss_scale": loss_scale,
        "private": None,
        "scheduler_starts": None,
        "frozen": {"tensors": {}},
        "names": {},
        "recipe": None,
    }


class SavedFiles:
    """A save's tensors and values, by key. Nothing is unpickled until it is asked for."""

    def __init__(self, save: distcore.OpenSave, sources: list[Checkpoint], contents: Contents | None = None) -> None:
        """``sources`` are the pretrained files that this job has at hand."""
        self._save = save
        self._sources = sources
        self.reader, self.values = contents or self._open()
        #: The key of each of the model's entries. Version 1 stored the names of ``torch.compile``'s wrapper.
        self.model_keys = {
            plain_name(key.removeprefix("model/")): key
            for key in (*self.reader.tensors, *self.values["objects"])
            if key.startswith("model/")
        }

    def _open(self) -> Contents:
        if not self._save.has(METADATA):
            raise distcore.DistcoreError(
                "it is in DeepSpeed's own format, from an earlier release; resume under DeepSpeed, and save again"
            )
        reader = Reader(self._save)
        if self._save.has(VALUES):
            with self._save.open(VALUES) as file:
                return reader, self._save.unpickle(file.read())
        # Versions 1 and 2 pickled the values one by one, among the tensors.
        objects = {key: reader.read_other(key) for key in reader.others}
        saved_groups = objects.pop("groups", None)
        members = self.unpack(objects.pop("members", None))
        loss_scale = self.unpack(objects.pop("loop"))["loss_scale"]
        return reader, older_values(objects, saved_groups, members, loss_scale)

    def unpack(self, stored: object) -> Any:
        """Numbers and text are stored as they are, and other values as pickles."""
        return self._save.unpickle(stored) if isinstance(stored, bytes) else stored

    def outline(self, key: str) -> Any:
        """A tensor's shape and type on the meta device, or any other value itself."""
        if key not in self.reader.tensors:
            return self.unpack(self.values["objects"][key])
        entry = self.reader.tensors[key]
        return torch.empty(entry.shape, dtype=entry.dtype, device="meta")

    def model_shapes(self) -> dict[str, Shape | None]:
        """None stands for an entry that is no tensor."""
        tensors = self.reader.tensors
        shapes = {name: tuple(tensors[key].shape) if key in tensors else None for name, key in self.model_keys.items()}
        return shapes | {name: tensor["shape"] for name, tensor in self.values["frozen"]["tensors"].items()}

    @functools.cached_property
    def frozen_weights(self) -> dict[str, StoredTensor]:
        """The weights that are in a pretrained model's files. Raises if those are not the same any more."""
        return frozen.resolve(self.values["frozen"], self._sources)

    def read_weights(self, weights: Mapping[str, Sharded], others: Mapping[str, Sharded]) -> None:
        """Fill the model's tensors, which are by name, and ``others``, which are by key."""
        targets = dict(others)
        for name, target in weights.items():
            if name in self.values["frozen"]["tensors"]:
                for box, chunk in chunks_of(target).items():
                    chunk.copy_(self.frozen_weights[name].read(box.region))
            else:
                targets[self.model_keys[plain_name(name)]] = target
        self.reader.read_into(targets)


class SavedState:
    """An open save. No method is a collective, so a backend calls them inside ``together``."""

    def __init__(self, files: SavedFiles, backend: distcore.Backend[Any, Any, Any], starts: Mapping[str, Any]) -> None:
        self._files = files
        self._backend = backend
        self._starts = starts
        #: For each optimizer, the index of the saved group for each of its own.
        self._orders: dict[int, list[int]] = {}
        self._scheduler_starts = files.values["scheduler_starts"]
        #: What the saving job's ``LossScale.state`` returned.
        self.loss_scale: tuple[float, int] | None = files.values["loss_scale"]
        #: ``TrainingState.private``, if this kind of backend saved it.
        self.private: Mapping[str, Any] = files.unpack(files.values["private"]) or {}

    @staticmethod
    def is_in(save: distcore.OpenSave) -> bool:
        """Whether a save is in this format."""
        return save.has(METADATA)

    def require_model(self, shapes: Mapping[str, Sequence[int] | None]) -> None:
        """Refuse a save of another model. ``shapes`` is for its whole state, with None for what is no tensor."""
        saved = self._files.model_shapes()
        wanted = {plain_name(name): None if shape is None else tuple(shape) for name, shape in shapes.items()}
        for name in (*wanted, *saved):
            if name not in saved or name not in wanted:
                raise distcore.DistcoreError(f"only {'it' if name in saved else 'the model'} has {name}")
            if saved[name] != wanted[name]:
                raise distcore.DistcoreError(
                    f"{name} has the shape {list(saved[name] or ())} in it, and {list(wanted[name] or ())} in the model"
                )
        _ = self._files.frozen_weights  # missing files are to be refused before anything is changed

    def optimizer_entries(self, index: int) -> dict[str, dict[str, Any]]:
        """For each parameter that has state, its entries. A tensor is on the meta device, and ``read`` fills one."""
        return {
            name: {entry: self._files.outline(key) for entry, key in keys.items()}
            for name, keys in self._optimizer_keys(index).items()
        }

    def _optimizer_keys(self, index: int) -> dict[str, dict[str, str]]:
        prefix = optimizer_prefix(index)
        keys: dict[str, dict[str, str]] = {}
        for key in (*self._files.reader.tensors, *self._files.values["objects"]):
            if key.startswith("factored/"):
                raise distcore.DistcoreError(f"{key} is sharded unlike its parameter; train this optimizer under DDP")
            if key.startswith(prefix):
                name, _, entry = plain_name(key).removeprefix(prefix).rpartition("/")
                keys.setdefault(name, {})[entry] = key
        return keys

    def own_state(self, index: int) -> Any:
        """``OptimizerState.own``, with a ``(key, name of a parameter like it)`` marker in place of each tensor."""
        return self._files.unpack(self._files.values["optimizers"][index]["own"])

    def outline(self, key: str) -> torch.Tensor:
        """The tensor of such a marker, on the meta device."""
        tensor: torch.Tensor = self._files.outline(key)
        return tensor

    def group_settings(self, index: int, members: Sequence[Collection[str]]) -> list[dict[str, Any]]:
        """The settings to put into each group of an optimizer, whose parameters over all ranks are ``members``.

        They are those of the saved group with the same parameters, with what the script has changed since.
        """
        if index >= len(self._files.values["optimizers"]):
            raise distcore.DistcoreError("it has only the weights; pass only='model' to start a new run from them")
        saved = self._files.values["optimizers"][index]
        saved_groups = self._files.unpack(saved["groups"])
        current = self._backend.optimizers[index].param_groups
        if len(saved_groups) != len(members):
            raise distcore.DistcoreError(
                f"its optimizer has {len(saved_groups)} groups, and this one {len(members)}; "
                "add the same parameter groups before load()"
            )
        if saved["members"] is None:
            order = groups.match_by_settings(current, saved_groups)
        else:
            order = groups.match_by_members([set(names) for names in members], list(map(set, saved["members"])))
        self._orders[index] = order
        starts = self._starts["optimizers"][index]
        settings = []
        for number, saved_number in enumerate(order):
            group = saved_groups[saved_number]
            is_known = number < len(starts) and saved_number < len(saved["start"] or ())
            if is_known:
                start = starts[number]
                saved_start = saved["start"][saved_number]
            else:  # a group that was added later, or a save of an earlier release
                start = starts[number] if number < len(starts) else changes.snapshot(groups.settings(current[number]))
                saved_start = self._guess_start(group, start)
            live = current[number] if number < len(current) else start
            settings.append(changes.merge_group(group, saved_start, live, start, can_apply=saved["own"] is None))
        return settings

    def _guess_start(self, saved: Mapping[str, Any], start: Mapping[str, Any]) -> dict[str, Any]:
        for key in changes.unexplained(saved, start):
            if key != "initial_lr":
                self._backend.warn_once(
                    f"the checkpoint has {key}={saved[key]} and this script {start[key]}; the checkpoint's is used, "
                    "since it does not tell whether training changed it. To use another, set it after load()"
                )
        return {"initial_lr": changes.snapshot(saved["initial_lr"])} if "initial_lr" in saved else {}

    def read(
        self,
        weights: Mapping[str, Any],
        optimizers: Sequence[Mapping[str, Mapping[str, Any]]] = (),
        by_key: Mapping[str, Sharded] | None = None,
    ) -> dict[str, Any]:
        """Fill each tensor or FlatShard in place, in its own type. Return those of ``weights`` that are no tensors."""
        others = dict(by_key or {})
        for index, state in enumerate(optimizers):
            keys = self._optimizer_keys(index)
            for name, entries in state.items():
                others |= {
                    keys[plain_name(name)][entry]: value for entry, value in entries.items() if is_sharded(value)
                }
        self._files.read_weights({name: value for name, value in weights.items() if is_sharded(value)}, others)
        objects = [name for name, value in weights.items() if not is_sharded(value)]
        return {name: self._files.outline(self._files.model_keys[plain_name(name)]) for name in objects}

    def scheduler_state(self, index: int, saved: Any) -> Any:
        """A scheduler's ``saved`` state, for this job's order of groups and with what the script has changed."""
        scheduler = self._backend.schedulers[index]
        owner = getattr(scheduler, "optimizer", None)
        number = next((number for number, other in enumerate(self._backend.optimizers) if other is owner), 0)
        order = self._orders.get(number, [])
        saved = groups.reorder_scheduler_state(saved, order)
        starts = self._starts["schedulers"]
        if index >= min(len(self._scheduler_starts or ()), len(starts)):
            return saved
        saved_start = groups.reorder_scheduler_state(self._scheduler_starts[index], order)
        return changes.merge_scheduler(saved, saved_start, scheduler.state_dict(), starts[index])


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")
