"""Lightning's ModelParallelStrategy: FSDP2 over the data-parallel ranks, around the script's tensor parallelism."""

from __future__ import annotations

import math
import re
import traceback
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

import distcore
from distcore_lightning.internals import overrides
from distcore_lightning.layouts import sharding
from distcore_lightning.layouts.base import Closure, Layout, refuse_lbfgs
from distcore_lightning.layouts.clipping import parameters_of
from distcore_lightning.layouts.devices import Distributed
from distcore_lightning.layouts.late import LateParameters
from distcore_torch.guards import (
    FullySharded,
    GradientLog,
    UnsplitParameters,
    WholeOnUse,
    copy_from_main,
    finish_pending_sums,
    replacing_parameters,
    require_separate_memory,
    set_timeout,
)

#: torch leaves the wrappers for compiling and for recomputation out of the names in a checkpoint.
_WRAPPERS = re.compile(r"_orig_mod\.|_checkpoint_wrapped_module\.")
#: The model's attribute with the names of the parameters that were sharded here. A later Trainer finds them sharded.
_SHARDED_HERE = "distcore_sharded_parameters"
#: In so many backward passes, the ranks of a tensor-parallel group compare their losses.
_COMPARED_LOSSES = 3


class _WholeNumbers(TorchFunctionMode):
    """Makes a number that is read from a DTensor the whole one. ``float(gradient.norm())`` is otherwise this rank's."""

    _READERS = ("item", "tolist", "__float__", "__int__", "__bool__")

    def __torch_function__(
        self, function: Any, types: object, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> object:
        if getattr(function, "__name__", "") in self._READERS and isinstance(arguments[0], DTensor):
            arguments = (arguments[0].full_tensor(), *arguments[1:])
        return function(*arguments, **keywords or {})


class GuardedModel:
    """One sharded model's guards."""

    def __init__(self, model: nn.Module, layout: Sharding, is_trained: bool) -> None:
        parameters = model.parameters()
        self._index_of: dict[torch.Tensor, int] = {parameter: index for index, parameter in enumerate(parameters)}
        self._log = GradientLog()
        sharded_here = set(vars(model).get(_SHARDED_HERE, ()))
        self.whole = WholeOnUse(parameter for name, parameter in model.named_parameters() if name in sharded_here)
        self.fsdp = None
        if is_trained and sharding.units_of(model):
            self.fsdp = FullySharded(model, layout.job, self._log)
        self._unsplit = None
        if is_trained and layout.plan.parallel.model_parallel > 1:
            self._unsplit = UnsplitParameters(model, layout.job, layout.device_mesh["tensor_parallel"])
        #: The parameters that have had a gradient on this rank since their last update.
        self._used: set[int] = set()
        self._completed: set[int] = set()

    def note_backward(self) -> bool:
        """Record the backward pass since the last call, and return whether there has been one."""
        reached = self._log.end_pass()
        if reached and self.fsdp is not None:
            self.fsdp.after_backward(reached)
        reached.update(self._index_of[parameter] for parameter in self.whole.add_gradients())
        self._used |= reached
        return bool(reached)

    def begin_backward(self) -> None:
        self._completed.clear()
        if self.fsdp is not None:
            self.fsdp.watch_gathered()

    def complete_gradients(self, parameters: list[nn.Parameter]) -> None:
        if self._unsplit is None:
            return
        finish_pending_sums(parameters)
        with_gradient = [parameter for parameter in parameters if parameter.grad is not None]
        due = {self._index_of[parameter] for parameter in with_gradient if parameter in self._index_of}
        self._unsplit.complete_gradients(due - self._completed)
        self._completed |= due

    def take_unused(self, parameters: list[nn.Parameter]) -> list[int]:
        indices = [self._index_of.get(parameter) for parameter in parameters]
        unused = set() if self.fsdp is None else self.fsdp.watched - self._used
        self._used.difference_update(indices)
        self._completed.difference_update(indices)
        self.whole.forget_copies()
        return [position for position, index in enumerate(indices) if index in unused]

    def remove_hooks(self) -> None:
        self._log.remove_hooks()
        if self.fsdp is not None:
            self.fsdp.remove_hooks()


class Sharding(Layout, Distributed):
    """Each rank has a shard of the model.

    The script's forward code runs between ``begin_forward`` and ``end_forward``, where the guards check its calls and
    gather what it computes with. A backward pass and an update must not be inside.
    """

    restores_state_by_name = True

    def on_connected(self) -> None:
        self.guarded: list[GuardedModel] = []
        self._late = LateParameters()
        self._forward: ExitStack | None = None
        self._losses_seen = 0
        super().on_connected()

    @overrides
    def setup_environment(self) -> None:
        self.join_job()
        self.set_mesh_shape(self.data_ranks, self.plan.parallel.model_parallel)
        super().setup_environment()
        for group in self.device_mesh.get_all_groups():  # a mesh gives its groups torch's default timeout
            set_timeout(group, self.job.group_timeout)

    def shard(self, model: nn.Module) -> None:
        """Copy rank 0's weights to every rank, as DDP does, and shard the parameters that the script has not."""
        require_separate_memory(self.job, model)
        whole = [tensor for tensor in (*model.parameters(), *model.buffers()) if not isinstance(tensor, DTensor)]
        outlines = self.job.all_gather([(tensor.shape, tensor.is_meta) for tensor in whole])
        if all(outline == outlines[0] for outline in outlines):
            copy_from_main([tensor for tensor in whole if not tensor.is_meta], self.root_device)
        del whole  # so that each is freed as soon as it is sharded
        with replacing_parameters(lambda: dict(model.named_parameters())):
            names = sharding.shard_remaining_parameters(model, self.device_mesh)
        vars(model)[_SHARDED_HERE] = [*vars(model).get(_SHARDED_HERE, ()), *names]

    def watch(self, model: nn.Module, is_trained: bool = True) -> None:
        is_alone = self.data_ranks == 1
        averaged = [parameter for parameter in model.parameters() if is_alone or isinstance(parameter, DTensor)]
        self._late.exclude(model, averaged)
        self.guarded.append(GuardedModel(model, self, is_trained))

    def stop_watching(self) -> None:
        while self.guarded:
            self.guarded.pop().remove_hooks()
        self._late = LateParameters()

    @property
    def _unit_guards(self) -> list[FullySharded]:
        return [model.fsdp for model in self.guarded if model.fsdp is not None]

    def reshard(self) -> None:
        """A forward pass without a backward pass leaves gathered copies in the place of some parameters."""
        self.end_forward()
        for model in self.models():
            for unit in sharding.units_of(model):
                unit.reshard()

    def begin_forward(self, kind: Hashable) -> None:
        """``kind`` tells apart the stretches of forward code that call different units."""
        if self._forward is not None:
            return
        self._forward = ExitStack()
        for guard in self._unit_guards[:1]:  # every model's units report to the check that is running
            self._forward.enter_context(guard.checking_calls(kind))
        for model in self.guarded:
            self._forward.enter_context(model.whole.turned(on=True))

    def end_forward(self, error: BaseException | None = None) -> None:
        """It is a collective, unless the forward code ends in ``error``."""
        forward = self._forward
        self._forward = None
        if forward is None:
            return
        if error is None:
            forward.close()
        else:
            forward.__exit__(type(error), error, error.__traceback__)

    @contextmanager
    def running_forward(self, kind: Hashable) -> Iterator[None]:
        """The context for one of the script's steps."""
        with ExitStack() as stack:
            for guard in self._unit_guards:
                stack.enter_context(guard.running())
            self.begin_forward(kind)
            try:
                yield
            except BaseException as error:
                self.end_forward(error)
                _explain_mixed_tensors(error)
                raise
            self.end_forward()

    @overrides
    def backward(self, loss: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        self.end_forward()
        self._losses_seen += 1
        if self.plan.parallel.model_parallel > 1 and self._losses_seen <= _COMPARED_LOSSES:
            self._require_same_loss(loss)
        for model in self.guarded:
            model.begin_backward()
        return super().backward(loss, *arguments, **keywords)

    def _require_same_loss(self, loss: torch.Tensor) -> None:
        """With different losses, the gradients of whole parameters would differ, and be taken for partial sums."""
        own = (loss.to_local() if isinstance(loss, DTensor) else loss).detach().double().sum()
        first = own.clone()
        dist.broadcast(first, group=self.device_mesh.get_group("tensor_parallel"), group_src=0)
        is_different = bool(own.isfinite()) and not math.isclose(own, first, rel_tol=1e-4)
        if self.job.all_reduce(float(is_different), "max"):
            raise distcore.DistcoreError(
                "the ranks of a tensor-parallel group have different losses, so they would drift apart; give them the "
                "same batches, as a sampler with distributed_sampler_kwargs does, and the same random seed"
            )

    def finish_backward(self, optimizers: Iterable[Optimizer]) -> None:
        for model in self.guarded:
            model.note_backward()
        self._average_late(optimizers)

    def _average_late(self, optimizers: Iterable[Optimizer]) -> None:
        late = self._late.among(parameters_of(optimizers))
        late = [parameter for parameter in late if not isinstance(parameter, DTensor)]
        if any(guard.is_gathered_copy(parameter) for guard in self._unit_guards for parameter in late):
            raise distcore.DistcoreError(
                "the optimizer holds FSDP2's temporary copy of a parameter, which a forward pass without a backward "
                "pass left in the model; call model.reshard() before giving the model's parameters to an optimizer"
            )
        self._late.average(late, self.job, self.device_mesh.get_group("data_parallel"))

    def complete_gradients(self, optimizer: Optimizer) -> None:
        ran_directly = [model.note_backward() for model in self.guarded]  # as loss.backward(), unknown to Lightning
        if any(ran_directly):
            self._average_late([optimizer])
        for model in self.guarded:
            model.complete_gradients(parameters_of([optimizer]))

    @contextmanager
    def updating(self, optimizer: Optimizer, step: int, closure: Closure | None) -> Iterator[Closure | None]:
        refuse_lbfgs(optimizer, "fsdp2")
        self.end_forward()
        # torch's own optimizers are written for DTensors, and need not pay for the check.
        self._may_read_shards = not type(optimizer).__module__.startswith("torch.optim.")
        self._optimizer_name = type(optimizer).__name__
        try:
            with ExitStack() as self._until_updated, super().updating(optimizer, step, closure) as checked:
                yield checked
        except RuntimeError as error:
            _explain_list_of_shards(error)
            raise

    def take_unused(self, parameters: list[nn.Parameter]) -> list[int]:
        return [position for model in self.guarded for position in model.take_unused(parameters)]

    def before_optimizer_runs(self) -> None:
        self._until_updated.enter_context(_explaining_failure_on_shards(self._optimizer_name))
        # A foreach optimizer otherwise refuses a list of sharded and whole parameters.
        self._until_updated.enter_context(implicit_replication())
        if self._may_read_shards:
            self._until_updated.enter_context(_WholeNumbers())

    def checksums(self) -> list[float]:
        return [number for guard in self._unit_guards for number in guard.checksums()]

    def require_agreement(self, sums: list[float]) -> None:
        guards = self._unit_guards
        for number, guard in enumerate(guards):
            size = len(sums) // len(guards)
            guard.require_same_path(sums[number * size : (number + 1) * size])

    @overrides
    def load_checkpoint(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        """Load with exactly those parameters trainable that have optimizer state in the checkpoint.

        torch demands state for every trainable parameter, though an unused one has none. It also drops the state of a
        frozen parameter, which the script may be about to thaw.
        """
        path = arguments[0] if arguments else keywords["path"]  # Fabric passes it by keyword
        saved = {key[2] for key in saved_keys(Path(self.broadcast(path))) if len(key) > 3 and key[1] == "state"}
        self.reshard()
        named = [pair for model in self.models() for pair in model.named_parameters()]
        named = [(_WRAPPERS.sub("", name), parameter) for name, parameter in named]
        with ExitStack() as stack:
            if saved and saved <= {name for name, _ in named}:
                for name, parameter in named:
                    stack.callback(parameter.requires_grad_, parameter.requires_grad)
                    parameter.requires_grad_(name in saved and parameter.is_floating_point())
            return super().load_checkpoint(*arguments, **keywords)


def saved_keys(checkpoint: Path) -> list[tuple[Any, ...]]:
    """The path to each value in a sharded checkpoint, such as ``("optimizer_0", "state", "head.weight", "step")``."""
    if not (checkpoint / ".metadata").is_file():
        return []
    return list((FileSystemReader(checkpoint).read_metadata().planner_data or {}).values())


@contextmanager
def _explaining_failure_on_shards(optimizer_name: str) -> Iterator[None]:
    """The context for an optimizer's update, which may use an operation that DTensor does not have."""
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_from_dtensor = any(module.startswith("torch.distributed.tensor.") for module in modules)
        if not is_from_dtensor or isinstance(error, torch.OutOfMemoryError | dist.DistError):
            raise
        raise distcore.DistcoreError(
            f"{optimizer_name} cannot update the shards of a parameter, which is what a rank has under fsdp2; "
            f"use the preset ddp, or an element-wise optimizer such as AdamW ({error!r})"
        ) from error


def _explain_mixed_tensors(error: BaseException) -> None:
    if isinstance(error, RuntimeError) and "mixed torch.Tensor and DTensor" in str(error):
        raise distcore.DistcoreError(
            "this step computes with a shard, such as a parameter's .data, a copy of a parameter, or a parameter that "
            f"the script itself has sharded or split; call .full_tensor() on it first, or use the preset ddp ({error})"
        ) from error


def _explain_list_of_shards(error: RuntimeError) -> None:
    """``torch.tensor()`` cannot take DTensors, and says so in terms of its storage."""
    if "its data is not allocated yet" in str(error):
        raise distcore.DistcoreError(
            "a hook makes a tensor of sharded values, as Lightning's grad_norm() does; on every rank, call "
            "torch.nn.utils.get_total_norm(gradients).full_tensor() instead, or use the preset ddp"
        ) from error
