"""The training loop that every backend on PyTorch shares."""

from __future__ import annotations

import itertools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

import distcore
from distcore_torch.checkpoint import folder as checkpoint
from distcore_torch.checkpoint import randomness
from distcore_torch.checkpoint.export import write_safetensors
from distcore_torch.engine import weights
from distcore_torch.engine.batches import MicroBatch
from distcore_torch.engine.losses import Losses
from distcore_torch.engine.parts import Parts, refuse
from distcore_torch.group import ProcessGroupStrategy
from distcore_torch.together import together


class Engine(ABC):
    """A model and its optimizer, laid out over the ranks. Every method but ``autocast`` is a collective.

    A backend implements the abstract methods, and ``_run`` where it has pipelines. It may use ``self._parts``
    (``find_units``, ``apply_recompute``, ``split``) and ``self._losses`` (``of``, ``inputs_for``, ``of_output``).
    """

    #: The user's model, under its own names.
    model: Any
    #: What ``make_optimizer`` gave.
    optimizer: Any
    scheduler: Any = None

    def __init__(
        self,
        strategy: ProcessGroupStrategy,
        model: Any,
        make_optimizer: Callable[[Any], Any],
        loss_fn: Callable[..., Any] | None,
        parts: Parts,
    ) -> None:
        self.strategy, self._parts, self._optimizer_factory = strategy, parts, make_optimizer
        #: The number of updates so far, those before a checkpoint included.
        self.steps = 0
        #: The global norm of the last update's gradient, before clipping.
        self.grad_norm: float | None = None
        ranks = strategy.plan.layout.size("data")
        self._losses = Losses(loss_fn, strategy.device, ranks, strategy.plan.batch.global_size or ranks)
        self._arity: int | None = None
        if not callable(model):
            refuse("model", f"got {type(model).__name__}", "pass a torch.nn.Module, or a function that makes one")
        if not callable(make_optimizer):
            hint = "pass lambda model: torch.optim.AdamW(model.parameters())"
            refuse("make_optimizer", "expected a function, since sharding replaces the parameters", hint)
        is_module = isinstance(model, torch.nn.Module)
        self._build(_without_gradients(model) if is_module else lambda: _without_gradients(model()))

    @abstractmethod
    def _build(self, model: Any) -> None:
        """Set ``self.model`` from a module or a factory, with rank 0's weights, and call ``_make_optimizer``."""

    @abstractmethod
    def _backward(self, loss: Any) -> None:
        """Add to the gradients, which are averaged over data ranks by the time that they are applied."""

    @abstractmethod
    def _update(self, scale: float) -> float:
        """Multiply the gradients by ``scale``, clip, apply and clear them, and give their norm before clipping.

        In fp16, a norm that is not finite means that the update was skipped. The scheduler is not the backend's.
        """

    @abstractmethod
    def _save_state(self, folder: Path) -> None:
        """Write the model, the optimizer and any loss scale into an empty folder."""

    @abstractmethod
    def _load_state(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        """Read them back, or refuse. The manifest has the saving job's world_size, parallel, layout and precision."""

    @abstractmethod
    def full_state(self) -> dict[str, Any]:
        """The whole model's ``state_dict`` on the CPU, on the main rank; empty on the others."""

    def _run(self, micro_batches: Sequence[MicroBatch], is_training: bool) -> None:
        """Run every micro-batch of a step; or, forward only, ``micro_batch_num`` of an evaluation."""
        for micro in micro_batches:
            with self.autocast():
                loss = self._losses.of(self.model, micro)
            if is_training:
                self._backward(loss)

    def _make_optimizer(self, model: Any) -> Any:
        """Set ``self.optimizer`` and ``self.scheduler`` from the sharded model, and give the optimizer."""
        made = self._optimizer_factory(model)
        self.optimizer, self.scheduler = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
        if not hasattr(self.optimizer, "param_groups"):
            refuse("make_optimizer", f"it gave {type(made).__name__}", "return an optimizer, or (optimizer, scheduler)")
        return self.optimizer

    def _build_hollow(self, factory: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
        """The factory's model with its parameters on meta; and their values by name, on the main rank only."""
        return weights.build_hollow(self.strategy, factory)

    def _require_same(self, model: Any) -> None:
        """Refuse, on every rank, a model whose tensors are not those of rank 0's in name, shape and type."""
        weights.require_same(self.strategy, model)

    @staticmethod
    def _replace_data(parameter: Any, data: Any) -> None:
        """Change what a parameter holds, even across the meta device, while every tie to it stays."""
        weights.replace_data(parameter, data)

    def _together(self, action: str) -> AbstractContextManager[None]:
        """A block that ends in a barrier, where any rank's failure is raised on all as "cannot ``action``"."""
        return together(self.strategy, action)

    def step(self, *batch: Any) -> float:
        """Train on this data rank's share of a global batch, and give the global loss."""
        plan, whole = self.strategy.plan, MicroBatch.whole(batch)
        count = (plan.batch.accumulation or 1) * plan.parallel.micro_batch_num
        if not whole.rows:
            raise distcore.DistcoreError("this rank's batch is empty; give each rank a sample, as sampler() does")
        if plan.batch.micro_size and whole.rows > plan.batch.micro_size * count:
            raise distcore.DistcoreError(
                f"step() got {whole.rows} samples, but a data rank's share of batch.global_size "
                f"({plan.batch.global_size}) is {plan.batch.micro_size * count}; pass that many, or change the config"
            )
        self._arity, parts = len(batch), whole.split(count)
        self._run([*parts, *[parts[-1].filler()] * (count - len(parts))], is_training=True)
        return self.update()

    def autocast(self) -> AbstractContextManager[Any]:
        """The context for a forward pass in the config's precision."""
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.strategy.plan.precision)
        return torch.autocast(self.strategy.device.type, dtype) if dtype else nullcontext()

    def backward(self, loss: Any) -> None:
        """Add the gradient of a mean, or of ``(sum, weight)``. The next update averages over calls and ranks."""
        if self.strategy.plan.parallel.pipeline_stage > 1:
            raise distcore.DistcoreError("with parallel.pipeline_stage, the schedule runs backward; use step()")
        self._backward(self._losses.count(loss))

    def update(self) -> float:
        """Clip and apply the gradients, step the scheduler, and give the global loss."""
        if not self._losses and self.strategy.plan.parallel.pipeline_stage == 1:
            raise distcore.DistcoreError("update() has no gradient to apply; call backward(loss) first")
        total, weight = self._global_sums()
        self.grad_norm = self._update(self._losses.expected / weight if weight else 0.0)
        self._losses.expected = weight or self._losses.expected
        self.steps += 1
        was_skipped = self.strategy.plan.precision == "fp16" and not math.isfinite(self.grad_norm)
        needs_metric = isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        if self.scheduler is not None and not (was_skipped or needs_metric):
            self.scheduler.step()
        return total / weight if weight else 0.0

    def evaluate(self, batches: Iterable[Any]) -> float:
        """The global loss over every data rank's batches, of which each may have any number; NaN where none has."""
        if self._losses:
            raise distcore.DistcoreError("evaluate() was called between backward() and update(); update first")
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        total = weight = 0.0
        try:
            with torch.no_grad():
                for micro_batches in self._in_lockstep(batches):
                    self._run(micro_batches, is_training=False)
                    sums = self._global_sums()
                    total, weight = total + sums[0], weight + sums[1]
        finally:
            for module, was_training in modes:
                module.training = was_training
        return total / weight if weight else math.nan

    def _in_lockstep(self, batches: Iterable[Any]) -> Iterator[list[MicroBatch]]:
        """One pass at a time, with fillers for this rank until every rank has run out."""
        count, last = self.strategy.plan.parallel.micro_batch_num, None
        stream = itertools.chain.from_iterable(map(self._split_for_evaluation, batches))
        while True:
            taken = list(itertools.islice(stream, count))
            states = self.strategy.all_gather((bool(taken), bool(taken or last)))
            if not any(has_more for has_more, _ in states):
                return
            last = taken[-1] if taken else last
            if not all(has_sample for _, has_sample in states):
                lender = states.index((True, True))
                lent = last.portable() if last and self.strategy.environment.global_rank == lender else None
                borrowed = self.strategy.broadcast(lent, lender)
                last = last or borrowed
            assert last is not None
            yield [*taken, *[last.filler()] * (count - len(taken))]

    def _split_for_evaluation(self, batch: Any) -> list[MicroBatch]:
        plan = self.strategy.plan
        is_arguments = isinstance(batch, tuple | list) and self._losses.takes(len(batch))
        if is_arguments and self._losses.takes(1):  # either reading fits, so follow step()
            is_arguments = self._arity != 1 or len(batch) == 1
        whole = MicroBatch.whole(tuple(batch) if is_arguments else (batch,))
        if plan.batch.micro_size:
            return whole.split(math.ceil(whole.rows / plan.batch.micro_size))
        return whole.split((plan.batch.accumulation or 1) * plan.parallel.micro_batch_num)

    def _global_sums(self) -> tuple[float, float]:
        total, weight = self.strategy._sum(self._losses.take())
        copies = self.strategy.plan.parallel.model_parallel
        return total / copies, weight / copies

    def save(self, path: str | os.PathLike[str], extra: Any = None) -> None:
        """Replace the checkpoint in the folder ``path``. A kill at any moment leaves the previous one whole."""
        if self._losses:
            raise distcore.DistcoreError("save() was called between backward() and update(); update first")
        record = {
            "extra": extra,
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "weight": self._losses.expected,
            "grad_norm": self.grad_norm,
        }
        checkpoint.save(self.strategy, Path(path), {"steps": self.steps, **self._kinds()}, record, self._save_state)

    def load(
        self, path: str | os.PathLike[str], missing_ok: bool = False, *, merge: Callable[[list[Any]], Any] | None = None
    ) -> Any:
        """Resume from ``path``, and give this rank's ``extra``; None where there is nothing and ``missing_ok``.

        Under another layout, extras that differ between ranks need ``merge``, from the list of them to one.
        """
        strategy, folder = self.strategy, Path(path)
        if (manifest := checkpoint.find(strategy, folder, missing_ok)) is None:
            return None
        for role, kind in self._kinds().items():
            if manifest.get(role) != kind:
                raise distcore.DistcoreError(
                    f"cannot load {path}: its {role} is {manifest.get(role)}, and this job's is {kind}; "
                    "use the same one, or carry only the weights over with export()"
                )
        record = checkpoint.read_record(strategy, folder, manifest, merge)
        self._load_state(folder / manifest["folder"] / "state", manifest)
        if self.scheduler is not None:
            self.scheduler.load_state_dict(record["scheduler"])
        self.steps, self.grad_norm, self._losses.expected = manifest["steps"], record["grad_norm"], record["weight"]
        randomness.restore(record["random"], strategy.device)
        randomness.branch(f"{self.steps}/{strategy.data_rank}", record.get("unshared", ()), strategy.device)
        return record["extra"]

    def _kinds(self) -> dict[str, str | None]:
        scheduler = None if self.scheduler is None else type(self.scheduler).__name__
        return {"optimizer": type(self.optimizer).__name__, "scheduler": scheduler}

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write the weights to ``path`` if it ends in .safetensors, else to model.safetensors in it; give the file."""
        file = Path(path) if Path(path).suffix == ".safetensors" else Path(path, "model.safetensors")
        state = self.full_state()
        with self._together(f"export {file}"):
            if self.strategy.is_main:
                write_safetensors(state, file)
        return file


def _without_gradients(model: Any) -> Any:
    """What a trial backward pass has left would otherwise go into the first update."""
    if isinstance(model, torch.nn.Module):
        model.zero_grad()
    return model
