"""Rehearse one rank: put the fakes in place, run the script, and report."""

from __future__ import annotations

import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ClassVar, SupportsFloat

import torch
from torch import nn

import distcore
from distcore_torch.engine.base import MakeOptimizer
from distcore_torch.engine.torch_backend import TorchBackend
from distcore_torch.engine_strategy import EngineStrategy
from distcore_torch.layout.parts import ModelSource
from distcore_torch.rehearsal import cuda_calls, cuda_kernels, internals, pretrained, saving, splits, unknown
from distcore_torch.rehearsal.fake_device import FakeDevice, storages

_EVALUATED_BATCHES = 2
#: The most that CUDA's allocator has been seen to reserve for each byte at the peak. Gathering parameters on other
#: streams leaves far more of its cache unused.
_HEADROOM = 1.2
_FSDP_HEADROOM = 1.5


class _RehearsedBackend(TorchBackend):
    """The real Backend, which tells the fake device what each tensor is for."""

    has_values = False
    fake_device: FakeDevice
    instances: list[_RehearsedBackend]
    samples: int | None = None
    has_run = False

    def build(self, model: ModelSource, make_optimizer: MakeOptimizer | None) -> None:
        if self.strategy.plan.parallel.zero_stage > 1:
            internals.shard_in_constant_time()
        if self.strategy.plan.parallel.expert_parallel > 1:
            splits.route_evenly()
        super().build(model, make_optimizer)
        self.instances.append(self)
        self._is_offloaded = self.strategy.plan.parallel.offload == "cpu"
        self._has_one_stage = self.strategy.plan.parallel.pipeline_stage == 1
        self._parameters = list(self.model.parameters())
        ledger = self.fake_device.ledger
        for storage in storages([*self.model.buffers(), *([] if self._is_offloaded else self._parameters)]):
            ledger.add(storage, "parameters")
        for parameter in self._parameters:
            if parameter.requires_grad and not parameter.is_meta:
                parameter.register_post_accumulate_grad_hook(self._note_gradient)

    def lay_out(self, model: ModelSource) -> None:
        """Fake weights cost nothing, so every rank makes its own, and none are sent from rank 0."""
        super().lay_out(model if isinstance(model, nn.Module) else model())

    def _note_gradient(self, parameter: torch.Tensor) -> None:
        ledger = self.fake_device.ledger
        for storage in storages([parameter.grad]):
            if self._is_offloaded:
                ledger.move_to_host(storage)
            else:
                ledger.add(storage, "gradients")
                ledger.assign(storage, "gradients")

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        is_there = all(storage in self.fake_device.ledger for storage in storages([tensor]))
        return tensor if is_there else tensor.clone()

    def run_micro_batches(self, micro_batches: Sequence[distcore.MicroBatch], is_training: bool) -> None:
        """Run two passes at most, since every later pass allocates the same as the second."""
        count = self.strategy.plan.parallel.micro_batch_num
        self.has_run = True
        if is_training and self.samples is None:
            self.samples = sum(micro.rows for micro in micro_batches if not micro.is_filler)
        with self.fake_device.allocating("activations"):
            super().run_micro_batches(micro_batches[: 2 * count], is_training)

    def arrange_fillers(self, micro_batches: Sequence[distcore.MicroBatch]) -> Sequence[distcore.MicroBatch]:
        """Every rank is taken to have the same batch as this one, so none needs a filler."""
        return [micro for micro in micro_batches if not micro.is_filler] if self._has_one_stage else micro_batches

    def autocast(self) -> AbstractContextManager[object]:
        return _both(self.fake_device.allocating("activations"), super().autocast())

    def apply_gradients(self, scale: float) -> SupportsFloat:
        self.has_run = True
        for parameter in self._parameters:
            self._note_gradient(parameter)
        with self.fake_device.allocating(None if self._is_offloaded else "optimizer"):
            return super().apply_gradients(scale)

    def inspect_mean(self, loss: torch.Tensor, micro: distcore.MicroBatch) -> distcore.Mean:
        """Fake counts would say nothing of padding."""
        return distcore.Mean()


class _RehearsedEngine(distcore.Engine[nn.Module, torch.optim.Optimizer, torch.Tensor]):
    """An Engine that evaluates only a little, and whose saves and exports are empty."""

    #: The ``extra`` of this rehearsal's last save to each path.
    _extras: ClassVar[dict[str, object]] = {}

    def evaluate(self, batches: Iterable[object], **options: Any) -> float:
        return super().evaluate(_first_few(batches), **options)

    def predict(
        self, batches: Iterable[object], function: Callable[..., object] | None = None, **options: Any
    ) -> list[Any]:
        return super().predict(_first_few(batches), function, **options)

    def save(self, path: str | os.PathLike[str], extra: object = None, **options: object) -> None:
        self._extras[os.fspath(path)] = extra
        _make_empty(path)

    def load(self, path: str | os.PathLike[str], *arguments: object, **options: object) -> Any:
        """The user's own saves are not read, so the job is rehearsed from its start."""
        return self._extras.get(os.fspath(path))

    def export(self, path: str | os.PathLike[str], *arguments: object, **options: object) -> Path:
        _make_empty(path)
        return Path(path)


def _first_few(batches: Iterable[object]) -> Iterable[object]:
    """``engine.batches`` is passed on as it is, so that its micro-batches are collated as in the job."""
    if getattr(batches, "is_unread", False):
        vars(batches)["evaluated_at_most"] = _EVALUATED_BATCHES
        return batches
    return itertools.islice(batches, _EVALUATED_BATCHES)


def _make_empty(path: str | os.PathLike[str]) -> None:
    """A script may go on to put a file of its own in that folder, or to move it."""
    if "://" in os.fspath(path):
        return
    is_file = Path(path).suffix == ".safetensors"
    (Path(path).parent if is_file else Path(path)).mkdir(parents=True, exist_ok=True)
    if is_file:
        Path(path).touch()


@contextmanager
def _both(first: AbstractContextManager[object], second: AbstractContextManager[object]) -> Iterator[None]:
    with first, second:
        yield


def rehearse(
    backend: type[EngineStrategy], run_script: Callable[[], None], previous: distcore.Rehearsal | None
) -> distcore.Rehearsal:
    """Rehearse this rank. It patches torch permanently, so it needs a process of its own."""
    device = FakeDevice()
    environment = distcore.get_environment()
    engines: list[_RehearsedBackend] = []
    _RehearsedBackend.fake_device = device
    _RehearsedBackend.instances = engines
    neighbours = internals.NeighbouringStages(previous.for_next_stage if previous else b"")
    internals.join_fake_group(environment.global_rank or 0, environment.world_size)
    internals.skip_ddp_reductions(lambda: device.allocating("gradients"))
    _simulate_other_ranks(backend, neighbours)
    _simulate_cuda(device, engines)
    saving.install()
    distcore.after_import("transformers.modeling_utils", pretrained.skip_weights)
    logging.disable(logging.ERROR)  # fake tensors log each error as well as raising it
    with device:
        run_script()
    if not any(engine.has_run for engine in engines):
        message = "the script ended without a step on an Engine, and only an Engine's steps can be rehearsed"
        hint = "train with strategy.engine(...), and give the script enough data for two steps"
        raise distcore.ConfigError(distcore.Finding.error("no-steps", "", message, hint))
    main = next((engine for engine in engines if engine.optimizer is not None), engines[0])
    plan = main.strategy.plan
    can_recompute = not (plan.options.recompute or main.parts.recompute) and bool(
        plan.options.units or main.parts.find_units(main.model)
    )
    return distcore.Rehearsal(
        plan=plan,
        parts=device.ledger.parts_at_peak(),
        headroom=_FSDP_HEADROOM if plan.parallel.zero_stage > 1 else _HEADROOM,
        samples=main.samples,
        recompute_keys={"torch.recompute": True} if can_recompute else {},
        possible_degrees=splits.possible_degrees(main.model, plan),
        findings=list(_caveats(main)),
        for_next_stage=neighbours.sent,
    )


def _simulate_other_ranks(backend: type[EngineStrategy], neighbours: internals.NeighbouringStages) -> None:
    def backend_class(strategy: EngineStrategy) -> type[TorchBackend]:
        if strategy.plan.parallel.pipeline_stage > 1:
            _connect_stages(neighbours)
        return _RehearsedBackend

    def sum_over_this_stage(strategy: EngineStrategy, values: Sequence[float]) -> list[float]:
        return [value * (strategy.plan.world_size // strategy.plan.parallel.pipeline_stage) for value in values]

    replacements = {
        "sum_over_ranks": sum_over_this_stage,
        "device": torch.device("cpu"),
        "backend_class": backend_class,
        "engine_class": lambda strategy: _RehearsedEngine,
        "variables": distcore.Strategy.variables,
        "host_group": lambda strategy: None,
        "all_reduce": distcore.Strategy.all_reduce,
        "broadcast": distcore.Strategy.broadcast,
        "all_gather": lambda strategy, value: [value] * strategy.plan.world_size,
    }
    for name, value in replacements.items():
        setattr(backend, name, value)


@functools.cache
def _connect_stages(neighbours: internals.NeighbouringStages) -> None:
    from distcore_torch.layout.pipeline import Pipeline

    exchange_shapes = Pipeline._exchange_shapes

    def same_on_every_data_rank(pipeline: Pipeline, work: Any) -> list[list[float]]:
        own = neighbours.from_first_stage(lambda: exchange_shapes(pipeline, work)[0], pipeline._is_first)
        return [list(own) for _ in range(pipeline._strategy.plan.layout.size("data"))]

    neighbours.install()
    Pipeline._exchange_shapes = same_on_every_data_rank  # type: ignore[method-assign, assignment]


def _simulate_cuda(device: FakeDevice, engines: Sequence[_RehearsedBackend]) -> None:
    def note_resize(storage: torch.UntypedStorage) -> None:
        device.ledger.add(storage, "communication")
        device.ledger.assign(storage, "communication")

    def item(tensor: torch.Tensor) -> object:
        return torch.Tensor.item(tensor) if unknown.is_asked_by_the_engine() else unknown.UnknownNumber()

    def values(tensor: torch.Tensor, *arguments: object, **keywords: object) -> object:
        if not unknown.is_asked_by_the_engine():
            unknown.refuse("this line reads a tensor's values")
        return [values(row) for row in tensor] if tensor.ndim else item(tensor)

    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    cuda_calls.install()
    cuda_kernels.install()
    splits.allow_grouped_products()
    internals.on_resize(note_resize)
    internals.prefer_foreach_optimizers(lambda: not any(engine._is_offloaded for engine in engines))
    for name, replacement in {"item": item, "tolist": values, "numpy": values}.items():
        setattr(internals.FakeTensor, name, replacement)
    nn.modules.module.register_module_parameter_registration_hook(lambda _, __, new: device.make_fake(new))


def _caveats(main: _RehearsedBackend) -> Iterator[distcore.Finding]:
    def caveat(key: str, message: str, hint: str) -> distcore.Finding:
        return distcore.Finding.warning("rough-estimate", key, message, hint)

    if getattr(main.strategy.plan.options, "compile", False):
        yield caveat("torch.compile", "the model was rehearsed uncompiled", "compiled, it usually needs less")
    if main.strategy.plan.parallel.expert_parallel > 1:
        hint = "a rank whose experts are chosen more often needs more for their activations"
        yield caveat("parallel.expert_parallel", "every expert was taken to get as many tokens", hint)
    if any(isinstance(module, nn.RNNBase | nn.Conv1d | nn.Conv2d | nn.Conv3d) for module in main.model.modules()):
        yield caveat("", "cuDNN's workspaces are not counted", "leave room for about one layer's activations more")
