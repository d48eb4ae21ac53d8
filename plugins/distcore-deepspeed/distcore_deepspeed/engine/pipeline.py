"""The training loop on DeepSpeed's pipeline engine."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from torch import nn

import distcore
from distcore_deepspeed import internals
from distcore_deepspeed.engine.zero import DeepSpeedEngine

_FILLER_SIZE = 2**14  # enough for a share on every data rank


class PipelineEngine(DeepSpeedEngine):
    """Each rank keeps one stage of ``model``. The other stages' parameters are on the meta device there."""

    def _place(self, config: dict[str, Any]) -> Any:
        strategy, model = self.strategy, self.model
        count = strategy.plan.parallel.pipeline_stage
        stages = self.parts.split(model, count)
        self._stage = strategy.plan.layout.coordinates(strategy.environment.global_rank or 0)["pipeline"]
        #: For each parameter, the stages that use it.
        self._owners: dict[Any, list[int]] = {}
        for index, stage in enumerate(stages):
            for parameter in stage.parameters():
                self._owners.setdefault(parameter, []).append(index)
        self._buffer_owners = {name: index for index, stage in enumerate(stages) for name in _buffers(model, stage)}
        for buffer in model.buffers():
            self._share(buffer)
        for parameter in model.parameters():
            self._share(parameter)
            if self._stage not in self._owners[parameter]:
                self.replace_data(parameter, torch.empty_like(parameter, device="meta"))
        layers = [
            _Layer(stage, self._run_stage) if index == self._stage else _absent for index, stage in enumerate(stages)
        ]
        with contextlib.redirect_stdout(io.StringIO()):  # it lists the layers, which here are whole stages
            module = _Module(layers, count, loss_fn=self._loss, partition_method="uniform", dynamic_shape=True)
        module.ties = self._tie()
        return module

    def _tie(self) -> list[tuple[Any, Any]]:
        """Give each parameter that several stages use a group, in which its gradients add up."""
        ties, groups = [], {}
        for parameter, owners in self._owners.items():
            if len(owners) > 1 and parameter.requires_grad:
                if tuple(owners) not in groups:
                    ranks = [[line[owner] for owner in owners] for line in self.strategy.plan.layout.groups("pipeline")]
                    groups[tuple(owners)] = dist.new_subgroups_by_enumeration(ranks)[0]
                if self._stage in owners:
                    parameter.ds_pipe_replicated = self._stage != owners[0]  # a norm counts it once
                    ties.append((parameter, groups[tuple(owners)]))
        return ties

    def _fill_groups(self, module: Any) -> None:
        # DeepSpeed sums each group's norm over the stages, and hangs where a stage has dropped an empty group.
        layer = module.forward_funcs[0]
        for index, group in enumerate(self._groups):
            if not group["params"]:
                filler = nn.Parameter(torch.zeros(_FILLER_SIZE, device=self.strategy.device))
                filler.ds_pipe_replicated = False
                layer.register_parameter(f"filler_{index}", filler)
                group["params"].append(filler)
                group.get("param_names", []).append(f"filler_{index}")

    def run_micro_batches(self, micro_batches: Sequence[Any], is_training: bool) -> None:
        # A batch may be any nest of values, so the stages take theirs from here, and DeepSpeed's loader gets a token.
        self._inputs, self._targets = deque(micro_batches), deque(micro_batches)
        token = torch.zeros(1, dtype=torch.long, device=self.strategy.device)
        self.native.set_dataiterator(itertools.repeat((token, token)))
        internals.run_pipeline(self.native, len(micro_batches), is_training)
        self._inputs.clear()
        self._targets.clear()

    def _run_stage(self, stage: Any, received: Any) -> Any:
        with self.autocast():
            if self._stage == 0:
                inputs = self.losses.inputs_for(self.model, self._inputs.popleft())
                output = stage(*(inputs if self._dtype == torch.float32 else self._cast(inputs)))
            else:
                output = stage(_AllUsed.apply(*received) if isinstance(received, tuple) else received)
        if self.native.is_last_stage():
            return output
        return tuple(map(_sendable, output)) if isinstance(output, tuple | list) else _sendable(output)

    def _loss(self, output: Any, token: Any) -> Any:
        with self.autocast():
            loss = self.losses.of_output(self.model, output, self._targets.popleft())
        return self._scale_loss(loss) * self.native.gradient_accumulation_steps()  # by which DeepSpeed divides

    def _step(self) -> None:
        internals.step_pipeline(self.native)

    def _norm_of(self, masters: Mapping[Any, Any]) -> float:
        own = super()._norm_of({each: master for each, master in masters.items() if not each.ds_pipe_replicated})
        square = torch.tensor(own**2, dtype=torch.float64, device=self.strategy.device)
        dist.all_reduce(square, group=self.native.grid.get_pipe_parallel_group())
        return math.sqrt(square)

    def _whole(self, parameter: Any) -> Any:
        owner = self._owners[parameter][0]
        is_sender = self._stage == owner and self.strategy.data_rank == 0
        return self._to_main(self._gather(parameter, is_sender) if self._stage == owner else None, owner)

    def _whole_buffer(self, buffer: Any) -> Any:
        name = next((name for name, each in self.model.named_buffers() if each is buffer), None)
        return self._to_main(super()._whole_buffer(buffer), self._buffer_owners.get(name, 0))

    def _to_main(self, value: Any, stage: int) -> Any:
        sender, rank = self.strategy.plan.layout.groups("pipeline")[0][stage], self.strategy.environment.global_rank
        carried = [value]
        if sender and rank == sender:
            dist.send_object_list(carried, dst=0)
        elif sender and rank == 0:
            dist.recv_object_list(carried, src=sender)
        return carried[0]


class _Module(PipelineModule):  # type: ignore[misc]
    """DeepSpeed ties whole layers that it builds itself; a model ties single parameters."""

    ties: list[tuple[Any, Any]]

    def get_tied_weights_and_groups(self) -> list[tuple[Any, Any]]:
        return self.ties


class _Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, stage: Any, run: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.stage, self.run_micro_batches = stage, run

    def forward(self, received: Any) -> Any:
        return self.run_micro_batches(self.stage, received)


class _AllUsed(torch.autograd.Function):  # type: ignore[misc]
    """DeepSpeed sends back a gradient for every float that it received, so a mask must get one too."""

    @staticmethod
    def forward(context: Any, *tensors: Any) -> Any:
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return tuple(each if wanted else None for each, wanted in zip(gradients, context.needs_input_grad, strict=True))


def _absent(value: Any) -> Any:
    """Stands for another rank's stage."""


def _sendable(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        raise distcore.DistcoreError(f"a pipeline stage must give tensors, but one gave {type(value).__name__}")
    value = value.contiguous()
    return value.detach().requires_grad_() if value.is_floating_point() and not value.requires_grad else value


def _buffers(model: Any, stage: Any) -> list[str | None]:
    held = set(stage.buffers())
    return [name for name, buffer in model.named_buffers() if buffer in held]
