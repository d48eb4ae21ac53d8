"""What the Engine of every backend on PyTorch shares."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import nn

import distcore
from distcore_torch.checkpoint import export, randomness
from distcore_torch.engine import loaders, weights
from distcore_torch.engine.parts import Parts, refuse
from distcore_torch.engine.released import ReleasedHooks
from distcore_torch.group import ProcessGroupStrategy

ModelSource = nn.Module | Callable[[], nn.Module]
#: From the sharded model to an optimizer, or to ``(optimizer, scheduler)``.
MakeOptimizer = Callable[[Any], Any]


class Engine(ReleasedHooks):
    """A ``distcore.Engine`` on torch's tensors, data loaders and random generators.

    A backend implements ``lay_out``, ``add_gradients``, ``apply_gradients``, ``write_state``, ``read_state`` and
    ``full_state``; and ``run_micro_batches`` where it has pipelines.
    """

    strategy: ProcessGroupStrategy

    def __init__(
        self,
        strategy: ProcessGroupStrategy,
        model: ModelSource,
        make_optimizer: MakeOptimizer | None,
        loss_fn: Callable[..., object] | None,
        parts: Parts,
    ) -> None:
        #: The keywords of ``strategy.engine``, with ``find_units``, ``apply_recompute`` and ``split``.
        self.parts = parts
        super().__init__(strategy, model, make_optimizer, loss_fn)

    def build(self, model: ModelSource, make_optimizer: MakeOptimizer | None) -> None:
        self._optimizer_factory = make_optimizer
        if isinstance(model, nn.Module):
            self.lay_out(_without_gradients(model))
        else:
            self.lay_out(lambda: _without_gradients(model()))

    def create_optimizer(self, model: nn.Module) -> torch.optim.Optimizer | None:
        """Set ``optimizer`` and ``scheduler`` from the sharded model, and give the optimizer; None for inference."""
        if self._optimizer_factory is None:
            return None
        made = self._optimizer_factory(model)
        self.optimizer, self.scheduler = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
        if not hasattr(self.optimizer, "param_groups"):
            refuse("make_optimizer", f"it gave {type(made).__name__}", "return an optimizer, or (optimizer, scheduler)")
        return self.optimizer

    def build_on_meta_device(self, factory: Callable[[], nn.Module]) -> tuple[nn.Module, dict[str, torch.Tensor]]:
        """The factory's model with its parameters on meta; and their values by name, on the main rank only."""
        return weights.build_hollow(self.strategy, factory)

    def require_same_model(self, model: nn.Module) -> None:
        """Refuse, on every rank, a model whose tensors are not those of rank 0's in name, shape and type."""
        weights.require_same(self.strategy, model)

    @staticmethod
    def replace_data(parameter: nn.Parameter, data: torch.Tensor) -> None:
        """Change what a parameter holds, even across the meta device, while every tie to it stays."""
        weights.replace_data(parameter, data)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def as_scalar(self, value: torch.Tensor | float) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            return torch.full((), value, device=self.strategy.device)
        value = _whole(value).reshape(())
        return value if value.itemsize >= 4 else value.float()

    def detach(self, tensor: torch.Tensor) -> torch.Tensor:
        return _whole(tensor).detach()

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        device = self.strategy.device
        return tensor.to(device, non_blocking=device.type != "cpu")

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to("cpu", copy=True)  # a view would be pickled with all that it is a view of

    def autocast(self) -> AbstractContextManager[object]:
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.strategy.plan.precision)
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

    def step_scheduler(self) -> None:
        if not isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):  # only the script has its metric
            self.scheduler.step()

    def sum_over_ranks(self, values: Sequence[float]) -> Sequence[float]:
        return self.strategy._sum(values)

    def peak_memory(self) -> int:
        device = self.strategy.device
        if device.type == "cpu":
            return super().peak_memory()
        return int(torch.get_device_module(device).max_memory_allocated(device))

    def is_stream(self, dataset: object) -> bool:
        return isinstance(dataset, torch.utils.data.IterableDataset) or super().is_stream(dataset)

    def indexed_loader(self, dataset: Any, indices: Collection[list[int]], seed: int, **options: Any) -> Iterable[Any]:
        return loaders.indexed_loader(dataset, indices, seed, options)

    def stream_loader(self, dataset: Any, batch_size: int | None, seed: int, **options: Any) -> Iterable[Any]:
        return loaders.stream_loader(dataset, batch_size, seed, options)

    def random_generators(self) -> Mapping[str, distcore.RandomGenerator]:
        return randomness.generators(self.strategy.device)

    def write_record(self, record: Mapping[str, object], file: BinaryIO) -> None:
        torch.save(record, file)

    def read_record(self, file: BinaryIO) -> dict[str, Any]:
        return dict(torch.load(file, map_location="cpu", weights_only=False))

    def write_export(self, path: Path) -> Path:
        """Write the weights to ``path`` if it ends in .safetensors, or else to model.safetensors in it."""
        file = path if path.suffix == ".safetensors" else path / "model.safetensors"
        state = self.full_state()
        with self.together(f"export {file}"):
            if self.strategy.is_main:
                export.write_safetensors(state, file)
        return file


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _without_gradients(model: nn.Module) -> nn.Module:
    """What a trial backward pass has left would otherwise go into the first update."""
    if isinstance(model, nn.Module):
        model.zero_grad()
    return model
