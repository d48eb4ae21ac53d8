"""The training loop on DeepSpeed's pipeline engine."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.pipe.engine import PipelineEngine as NativePipeline
from torch import nn

import distcore
from distcore_deepspeed.engine import weights
from distcore_deepspeed.engine.zero import DeepSpeedBackend
from distcore_deepspeed.internals import passes
from distcore_deepspeed.internals.patching import replace, require
from distcore_deepspeed.internals.slices import Master
from distcore_torch.guards import copy_from_main

#: What one stage sends to the next.
Activations = torch.Tensor | tuple[torch.Tensor, ...]
Tie = tuple[nn.Parameter, dist.ProcessGroup]
_PLACEHOLDER_SIZE = 2**14  # enough for a share on every data rank


class PipelineBackend(DeepSpeedBackend):
    """A Backend in which each rank keeps one stage. The other stages' parameters are on the meta device there."""

    native: NativePipeline
    _module: _Module
    #: The micro-batch that this stage is running; and on the first stage, the model's latest arguments.
    _current: distcore.MicroBatch | None = None
    _inputs: tuple[object, ...] | None = None

    def _place(self) -> _Module:
        strategy = self.strategy
        model = self.model
        count = strategy.plan.parallel.pipeline_stage
        self._stages = self.parts.split(model, count)
        self._stage = strategy.plan.layout.coordinates(strategy.environment.global_rank or 0)["pipeline"]
        self._modules_by_stage = [set(map(id, stage.modules())) for stage in self._stages]
        #: For each parameter, the stages that use it.
        self._owners: dict[nn.Parameter, list[int]] = {}
        for index, stage in enumerate(self._stages):
            for parameter in stage.parameters():
                self._owners.setdefault(parameter, []).append(index)
        weights.place_buffers(model, strategy.device)
        for parameter in model.parameters():
            if parameter.is_floating_point() and self._dtype != torch.float32:  # before it takes the device's memory
                parameter.data = parameter.data.to(self._dtype)
            copy_from_main([parameter], strategy.device)
            if self._stage not in self._owners[parameter]:
                self.replace_data(parameter, torch.empty_like(parameter, device="meta"))
        self._layer = _Layer(self._stages[self._stage], self._run_stage)
        layers = [self._layer if index == self._stage else _other_stage for index in range(count)]
        with contextlib.redirect_stdout(io.StringIO()):  # it lists the layers, which here are whole stages
            module = _Module(layers, count, loss_fn=self._loss, partition_method="uniform", dynamic_shape=True)
        require(PipelineModule, "get_tied_weights_and_groups")
        module.ties = list(self._tie())
        return module

    def _tie(self) -> Iterator[Tie]:
        """Give each parameter that several stages use a group, in which its gradients add up."""
        groups: dict[tuple[int, ...], dist.ProcessGroup] = {}
        timeout = self.strategy.group_timeout
        for parameter, owners in self._owners.items():
            if len(owners) > 1:
                if tuple(owners) not in groups:
                    ranks = [[line[owner] for owner in owners] for line in self.strategy.plan.layout.groups("pipeline")]
                    groups[tuple(owners)] = dist.new_subgroups_by_enumeration(ranks, timeout=timeout)[0]
                if self._stage in owners:
                    replace(parameter, "ds_pipe_replicated", self._stage != owners[0])  # the norm counts it once
                    yield parameter, groups[tuple(owners)]

    def _fill_empty_groups(self) -> None:
        # DeepSpeed sums each group's norm over the stages, and hangs where a stage has dropped an empty group.
        assert self._groups
        for index, group in enumerate(self._groups.optimizer.param_groups):
            placeholder = None
            if not group["params"]:
                placeholder = nn.Parameter(torch.zeros(_PLACEHOLDER_SIZE, device=self.strategy.device))
                vars(placeholder)["ds_pipe_replicated"] = False
                group["params"].append(placeholder)
            self._layer.register_parameter(f"filler_{index}", placeholder)

    def _run_passes(self, micro_batches: Sequence[distcore.MicroBatch], is_training: bool) -> None:
        # A batch may be any nest of values, so the stages take theirs from here, and DeepSpeed's loader gets a token.
        self._pending = deque(micro_batches)
        token = torch.zeros(1, dtype=torch.long, device=self.strategy.device)
        self.native.set_dataiterator(itertools.repeat((token, token)))
        passes.run_pipeline(self.native, len(micro_batches), is_training)
        self._current = None
        self._inputs = None

    def _run_stage(self, stage: nn.Module, received: Activations) -> object:
        micro = self._pending.popleft()
        self._current = micro
        inputs: tuple[object, ...]
        with self.autocast():
            if self._stage > 0:
                inputs = (_AllUsed.apply(*received) if isinstance(received, tuple) else received,)
            elif micro.is_filler and self._inputs:
                inputs = self._inputs
            else:
                inputs = weights.cast_floats(self.losses.inputs_for(self.model, micro), self._dtype)
                self._inputs = inputs
            if micro.is_filler:  # call_function keeps the buffers as they were
                output = self.call_function(lambda *_: stage(*inputs), stage, micro)
            else:
                with self.seeds.in_stage(micro.number, self._stage):
                    output = stage(*inputs)
        if self.native.is_last_stage():
            return output
        return tuple(map(_sendable, output)) if isinstance(output, tuple | list) else _sendable(output)

    def _loss(self, output: object, token: torch.Tensor) -> torch.Tensor:
        assert self._current
        if self._current.is_filler:  # the script's function must not count it
            return sum((tensor.float().sum() * 0 for tensor in self.tensors_in(output)), self.as_scalar(0.0))
        with self.autocast():
            loss = self.losses.of_output(self.model, output, self._current)
        if not self._is_in_step:
            return loss
        count: int = self.native.gradient_accumulation_steps()  # by which DeepSpeed divides
        return self._scale_loss(loss) * count

    def _step(self) -> None:
        assert self._guard
        self._module.used = self._guard.reduction.used
        passes.step_pipeline(self.native)

    def _norm_of(self, masters: Sequence[Master]) -> float:
        counted = [master for master in masters if not require(next(iter(master.slices)), "ds_pipe_replicated")]
        own = super()._norm_of(counted)
        square = torch.tensor(own, dtype=torch.float64, device=self.strategy.device).square()
        dist.all_reduce(square, group=self.native.grid.get_pipe_parallel_group())
        return math.sqrt(square)

    def _label_of_copies(self, parameter: nn.Parameter) -> str:
        return f"stages {self._owners[parameter]}"

    def _aliases(self) -> dict[str, str]:
        tensors = {id(value): name for name, value in reversed(self.model.state_dict(keep_vars=True).items())}
        modules = {id(module): name for name, module in self.model.named_modules()}
        aliases = {}
        for index, stage in enumerate(self._stages):
            for key, value in stage.state_dict(keep_vars=True).items():
                path, _, entry = key.rpartition(".")
                owner = modules.get(id(stage.get_submodule(path))) if entry == "_extra_state" else None
                if owner:
                    aliases[f"{index}.stage.{key}"] = f"{owner}.{entry}"
                elif id(value) in tensors:
                    aliases[f"{index}.stage.{key}"] = tensors[id(value)]
        return aliases

    def _is_saved_here(self, name: str, value: object) -> bool:
        if isinstance(value, nn.Parameter):
            return self._stage == self._owners[value][0]
        # A buffer, or a module's extra state, is saved by the last stage that runs its module.
        module = self.model.get_submodule(name.rpartition(".")[0])
        stages = [index for index, modules in enumerate(self._modules_by_stage) if id(module) in modules]
        return self._stage == max(stages, default=0) and super()._is_saved_here(name, value)


class _Module(PipelineModule):
    """A PipelineModule that ties single parameters, as a model does, and not only layers that DeepSpeed builds."""

    ties: list[Tie]
    #: The parameters that have a gradient in this step.
    used: set[nn.Parameter]

    def get_tied_weights_and_groups(self) -> list[Tie]:
        return [(parameter, group) for parameter, group in self.ties if parameter in self.used]


class _Layer(nn.Module):
    """This rank's whole stage, as the one layer that DeepSpeed calls."""

    def __init__(self, stage: nn.Module, run: Callable[[nn.Module, Activations], object]) -> None:
        super().__init__()
        self.stage = stage
        self._run = run

    def forward(self, received: Activations) -> object:
        return self._run(self.stage, received)


class _AllUsed(torch.autograd.Function):
    """An identity that gives every input a gradient, even a mask, since DeepSpeed sends one back for each float."""

    @staticmethod
    def forward(context: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        wanted = zip(gradients, context.needs_input_grad, strict=True)
        return tuple(gradient if is_wanted else None for gradient, is_wanted in wanted)


def _other_stage(value: object) -> None:
    """Stands for another rank's stage."""


def _sendable(value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise distcore.DistcoreError(f"a pipeline stage must return tensors, but one returned {type(value).__name__}")
    value = value.contiguous()
    return value.detach().requires_grad_() if value.is_floating_point() and not value.requires_grad else value
