"""What every Backend on PyTorch shares."""

from __future__ import annotations

import pickle
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Literal, SupportsFloat, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

import distcore
from distcore_torch.checkpoint.checkpointer import Checkpointer, non_finite
from distcore_torch.checkpoint.internals import TensorUnpickler, torch_load
from distcore_torch.data import randomness
from distcore_torch.data.loaders import TorchLoaders
from distcore_torch.dtensors import is_dtensor
from distcore_torch.engine import generation, means, readback, values
from distcore_torch.engine.buffers import BufferCopies
from distcore_torch.guards import precision
from distcore_torch.guards.buffers import preserved_buffers
from distcore_torch.guards.fillers import Fillers, zero_loss
from distcore_torch.guards.memory import require_separate_memory
from distcore_torch.guards.own_collectives import refusing_own_collectives
from distcore_torch.guards.turns import Turns
from distcore_torch.layout import compiling, weights
from distcore_torch.layout.parts import ModelSource, Parts
from distcore_torch.optimizers import stepping
from distcore_torch.strategy.group import ProcessGroupStrategy

T = TypeVar("T")
#: Takes the sharded model, and returns an optimizer, or a tuple or list of optimizers and their schedulers.
MakeOptimizer = Callable[[Any], torch.optim.Optimizer | Sequence[object]]


class Backend(distcore.Backend[nn.Module, torch.optim.Optimizer, torch.Tensor]):
    """A ``distcore.Backend`` on torch's tensors, data loaders and random generators.

    A backend implements ``lay_out``, ``add_gradients``, ``apply_gradients``, ``save_state``, ``load_state`` and
    ``full_state``; and ``run_micro_batches`` where it has pipelines.
    """

    strategy: ProcessGroupStrategy
    loaders = TorchLoaders()
    unpickler = TensorUnpickler
    #: Whether the layout puts collectives into the model's forward pass, as sharded weights do. ``lay_out`` sets it.
    communicates_in_forward = False

    def __init__(self, strategy: ProcessGroupStrategy, loss_fn: Callable[..., object] | None, parts: Parts) -> None:
        super().__init__(strategy, loss_fn)
        #: The keywords of ``strategy.engine``, with ``find_units``, ``apply_compile``, ``apply_recompute``, ``split``.
        self.parts = parts
        #: Writes and reads the format that the backends on PyTorch share.
        self.checkpointer = Checkpointer(self, strategy)
        self._models = strategy.models
        self._widens_inputs = False
        self._fillers = Fillers(strategy, self.tensors_in)
        self._means = means.Means(self.tensors_in, strategy.plan.batch.micro_size)

    @property
    def forward_needs_all_ranks(self) -> bool:
        """Whether a forward pass may wait for other data ranks. A loss function can call any Engine's model."""
        return self._models.communicate and self.strategy.plan.layout.size("data") > 1

    def build(self, model: ModelSource, make_optimizer: MakeOptimizer | None) -> None:
        self._optimizer_factory = make_optimizer
        if isinstance(model, nn.Module):
            self.lay_out(self.normalize_model(model))
        else:
            with self.checkpointer.origins.recording(lambda: self.normalize_model(model())) as factory:
                self.lay_out(factory)
        self.checkpointer.note_settings()
        self._buffers = BufferCopies(self.model, self.strategy.device)
        syncs_statistics = any(isinstance(module, nn.SyncBatchNorm) for module in self.model.modules())
        self._models.add(self.model, self.strategy, communicates=self.communicates_in_forward or syncs_statistics)

    @abstractmethod
    def lay_out(self, model: ModelSource) -> None:
        """Set ``model``, with rank 0's weights and laid out as the plan says, and call ``create_optimizer``."""

    def normalize_model(self, model: nn.Module) -> nn.Module:
        """Remove ``torch.compile``'s wrappers and any gradients, and make trainable weights fp32.

        With no optimizer, the model is frozen.
        """
        if not isinstance(model, nn.Module):
            raise distcore.ConfigError.of(
                "model", f"the factory returned {type(model).__name__}", "return a torch.nn.Module"
            )
        model = compiling.unwrap(model)
        model.zero_grad()  # what a trial backward pass has left would otherwise go into the first update
        if self._optimizer_factory is None:
            model.requires_grad_(False)
        if precision.widen_weights(model, self.strategy.plan.precision) and self.strategy.plan.precision == "fp32":
            self._widens_inputs = True
            model.register_forward_pre_hook(precision.widen_inputs, with_kwargs=True)
        return model

    def is_in_eval_mode(self) -> bool:
        return not self.model.training

    def run_micro_batches(self, micro_batches: Sequence[distcore.MicroBatch], is_training: bool) -> None:
        super().run_micro_batches(self.arrange_fillers(micro_batches), is_training)

    def arrange_fillers(self, micro_batches: Sequence[distcore.MicroBatch]) -> Sequence[distcore.MicroBatch]:
        """Return the micro-batches to run. In its fillers, this rank will repeat another rank's calls of the model.

        A backend that overrides ``run_micro_batches`` calls it first, on every rank. It does nothing in a pipeline.
        """
        if not self.needs_fillers or self.strategy.plan.parallel.pipeline_stage > 1:
            return micro_batches
        return self._fillers.arrange(micro_batches)

    def call_function(self, function: Callable[..., object], model: object, micro: distcore.MicroBatch) -> object:
        call: Callable[[], object] = partial(super().call_function, function, model, micro)
        if micro.is_unmatched and not micro.is_filler:
            call = refusing_own_collectives(self._fillers.data_group)(call)
        if not (micro.is_filler or torch.is_grad_enabled() or self.losses.are_predictions):
            call = partial(self._means.evaluate, call, micro)
        if self.losses.are_predictions and self.strategy.plan.parallel.pipeline_stage > 1:
            with generation.refused(self.model):
                return call()
        if self.losses.are_predictions:
            return self._predict(None if micro.is_filler else call, self._callable_models(model))
        if self._fillers.has_partner(micro):
            models = self._callable_models(model)
            if micro.is_filler:
                return self._fillers.follow(micro, models)
            return self._fillers.lead(micro, models, call)
        if not micro.is_filler:
            return call()
        if self.needs_fillers or self.strategy.plan.parallel.pipeline_stage > 1:  # the backend has arranged nothing
            with preserved_buffers(self.model.modules()):
                return call()
        return self.loss_of_empty_share()

    def _callable_models(self, model: object) -> dict[int, nn.Module]:
        """A backend may pass the function a wrapper of its own as ``model``."""
        return {**self._models.by_number, -1: model if isinstance(model, nn.Module) else self.model}

    def _predict(self, call: Callable[[], object] | None, models: Mapping[int, nn.Module]) -> object:
        turns = Turns(self.strategy, models) if self.needs_fillers else None
        with generation.unsynchronised(models.values(), after=turns.pause if turns else lambda: None):
            if turns:
                result = turns.run(call, self._fillers.are_present)
            elif call:
                result = call()
        return zero_loss([], self.strategy.device) if call is None else result

    def inspect_mean(self, loss: torch.Tensor, micro: distcore.MicroBatch) -> distcore.Mean:
        mean = self._means.inspect(loss, micro)
        return mean._replace(divisor=self.detach(mean.divisor)) if is_dtensor(mean.divisor) else mean

    def reduction_of(self, loss: torch.Tensor) -> Literal["mean", "sum"] | None:
        return means.reduction_of(loss)

    def start_reading(self, scalars: Sequence[SupportsFloat]) -> Callable[[], Sequence[float]]:
        return readback.start_reading(scalars, self.strategy.device)

    def loss_of_empty_share(self) -> torch.Tensor:
        """Where ``needs_fillers`` is false, the loss of a rank that has no sample: a gradient of zero everywhere."""
        return zero_loss(list(self.model.parameters()), self.strategy.device)

    def create_optimizer(self, model: nn.Module) -> torch.optim.Optimizer | None:
        """Set ``optimizers`` and ``schedulers`` from the sharded model. Return the first optimizer, if there is one."""
        if self._optimizer_factory is not None:
            self.set_optimizers(self._optimizer_factory(model), stepping.is_optimizer)
            stepping.require_steppable(self.optimizers, self.schedulers)
        return self.optimizer

    def build_on_meta_device(
        self, factory: Callable[[], nn.Module], *, defers_reads: bool = False
    ) -> tuple[nn.Module, weights.Values]:
        """Return the factory's model on the meta device, and its parameters' values, which only the main rank gets.

        With ``defers_reads``, every rank gets a ``StoredTensor`` for each value that the factory has left in its files.
        """
        return weights.build_on_meta_device(self.strategy, factory, defers_reads)

    def require_same_model(self, model: nn.Module) -> None:
        """Refuse, on every rank, a model whose tensors differ from rank 0's in name, shape or type, or overlap."""
        weights.require_same(self.strategy, model)
        require_separate_memory(self.strategy, model)

    @staticmethod
    def replace_data(parameter: nn.Parameter, data: torch.Tensor) -> None:
        """Replace a parameter's data in place, even to or from the meta device, so that tied weights stay tied."""
        weights.replace_data(parameter, data)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def as_scalar(self, value: torch.Tensor | float) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            return torch.full((), value, device=self.strategy.device)
        value = _whole(value)
        if value.ndim:
            value = value.reshape(())
        return value if value.itemsize >= 4 else value.float()

    def detach(self, tensor: torch.Tensor) -> torch.Tensor:
        return _whole(tensor).detach()

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        device = self.strategy.device
        if tensor.device != device:
            tensor = tensor.to(device, non_blocking=device.type != "cpu")
        return precision.widened(tensor) if self._widens_inputs else tensor

    def object_to_device(self, value: Any) -> object:
        return value if isinstance(value, nn.Module) else value.to(self.strategy.device)

    def learning_rate(self) -> float | None:
        rates = [group["lr"] for optimizer in self.optimizers for group in optimizer.param_groups if "lr" in group]
        return None if not rates or rates[0] is None else float(rates[0])

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to("cpu", copy=True)  # a view would be pickled with its whole storage

    def autocast(self) -> AbstractContextManager[object]:
        dtype = precision.HALF_TYPES.get(self.strategy.plan.precision)
        return torch.autocast(self.strategy.device.type, dtype) if dtype else nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, was_training in modes:
                module.training = was_training

    def keep_buffers(self) -> None:
        self._buffers.keep()

    def restore_buffers(self, norm: SupportsFloat) -> None:
        self._buffers.restore(norm)

    def value_chunks(self, tensor: torch.Tensor) -> Iterable[torch.Tensor]:
        return values.chunks_of(tensor)

    def has_optimizer_state(self) -> bool:
        return any(getattr(optimizer, "state", None) for optimizer in self.optimizers)

    def step_scheduler(self) -> None:
        for scheduler in self.stepped_schedulers():
            scheduler.step()

    def stepped_schedulers(self) -> list[Any]:
        """All but those that follow a metric, which only the script has."""
        return [scheduler for scheduler in self.schedulers if not isinstance(scheduler, ReduceLROnPlateau)]

    def from_last_stage(self, value: T) -> T:
        """The last stage sends it to the others, so no rank receives the values of the other pipelines."""
        own_rank = self.strategy.environment.global_rank
        *earlier, last = next(line for line in self.strategy.plan.layout.groups("pipeline") if own_rank in line)
        carried = [value]
        if own_rank != last:
            dist.recv_object_list(carried, last, self.strategy.host_group(), torch.device("cpu"))
            return carried[0]
        for rank in earlier:
            dist.send_object_list(carried, rank, self.strategy.host_group(), torch.device("cpu"))
        return value

    def peak_memory(self) -> int:
        device = self.strategy.device
        if device.type == "cpu":
            return super().peak_memory()
        return int(torch.get_device_module(device).max_memory_allocated(device))

    def random_generators(self) -> Mapping[str, distcore.RandomGenerator]:
        return randomness.generators(self.strategy.device)

    def handling_state(self) -> AbstractContextManager[object]:
        """In inference mode a DTensor cannot be detached, and a loaded optimizer's state could never be updated."""
        return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()

    def write_record(self, record: Mapping[str, object], file: BinaryIO) -> None:
        torch.save(record, file)

    def read_record(self, file: BinaryIO, unpickler: type[pickle.Unpickler]) -> dict[str, Any]:
        return dict(torch_load(file, unpickler))

    def model_name(self) -> str:
        return type(self.model).__name__

    def non_finite_weights(self) -> Collection[str]:
        return non_finite(self.model.named_parameters())

    def restore_scheduler(self, state: Any) -> None:
        self.checkpointer.restore_schedulers(state if len(self.schedulers) > 1 else [state])

    def weights_for_export(self) -> Mapping[str, Any]:
        """This rank's tensors or FlatShards of the model's state. By default the main rank gets all of it at once."""
        return self.full_state()

    def export_weights(self, export: distcore.Export) -> Path:
        """Write one file if the path ends in .safetensors, or else a folder in the model's own format."""
        return self.checkpointer.export(export, self.weights_for_export())


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
