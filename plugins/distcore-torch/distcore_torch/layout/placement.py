"""Distribute a model over the ranks, and keep track of where each of its tensors is."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

import distcore
from distcore_torch.data import randomness
from distcore_torch.dtensors import is_dtensor
from distcore_torch.guards.memory import require_separate_memory
from distcore_torch.guards.replacing import replacing_parameters
from distcore_torch.guards.weights import copy_from_main
from distcore_torch.huggingface import stages as model_stages
from distcore_torch.huggingface.models import find_transformer
from distcore_torch.layout import compiling, context, moving, sharding, weights
from distcore_torch.layout.experts import Experts
from distcore_torch.layout.parts import ModelSource, Parts, Stage, balance
from distcore_torch.options import TorchOptions
from distcore_torch.strategy import shared_groups
from distcore_torch.strategy.mesh import Mesh

if TYPE_CHECKING:
    from torch.distributed.tensor.parallel import ParallelStyle

    from distcore_torch.strategy.group import ProcessGroupStrategy

State = dict[str, Any]


class Placement:
    """A model that has been laid out over the ranks, with a record of which ranks hold each of its parameters.

    A parameter is identified by its index in ``parameters``, which is the same on every rank.

    Args:
        strategy: The job's strategy.
        source: The model, or a function that makes it.
        parts: What the script has said of the model's parts.
        has_values: Whether tensors have values. In a rehearsal they have only shapes.
    """

    def __init__(self, strategy: ProcessGroupStrategy, source: ModelSource, parts: Parts, has_values: bool) -> None:
        plan = strategy.plan
        parallel = strategy.plan.parallel
        device = strategy.device
        self.strategy = strategy
        if isinstance(plan.options, TorchOptions):
            self.options = plan.options
        else:  # another backend runs this Engine
            self.options = plan.sections.get("torch") or TorchOptions()
        #: The mesh over which the weights are laid out. Its ``shard`` and ``data`` include the context ranks.
        self.mesh = Mesh.shared(device.type, plan, context.as_data_ranks(plan.layout))
        #: The model's experts, where they are split.
        self.experts: Experts | None = None
        self.is_fsdp = parallel.zero_stage > 1
        #: Whether a pass holds collectives between ranks that have different data.
        self.passes_join_data_ranks = self.is_fsdp or parallel.expert_parallel > 1
        #: Whether any rank lacks a part of the model.
        self.is_split = self.passes_join_data_ranks or parallel.model_parallel > 1 or parallel.pipeline_stage > 1
        self.casts_parameters = self.options.casts_parameters(plan)
        self.model, values = self._build(source)
        moving.to_device(self.model, device, with_parameters=not self.is_split)
        stages = self._cut(parts) if parallel.pipeline_stage > 1 else [self.model]
        self.stage: int = self.mesh.get_local_rank("pipeline")
        #: What this rank runs: the model, or its stage of it.
        self.root = stages[self.stage]
        self._slots = sharding.Slots(self.model, stages)
        holdings = [self._slots.within(stage) for stage in stages]
        with replacing_parameters(self._slots.parameters):
            self._split(parts, holdings[self.stage], has_values)
        by_name = self._slots.parameters()
        if values is not None:
            shard_device = torch.device("cpu") if parallel.offload == "cpu" else device
            weights.fill(by_name, holdings[self.stage], values, device, shard_device)
        for module in self.root.modules():
            _move(module, device)
        if not self.is_fsdp:
            moving.pack_recurrent_weights(self.root)
        self.names = list(by_name)
        self.parameters = list(by_name.values())
        self.name_of = dict(zip(self.parameters, self.names, strict=True))
        #: The parameters of this rank's stage.
        self.held = [index for index, name in enumerate(self.names) if name in holdings[self.stage]]
        #: This stage's parameters that FSDP2 does not manage, and whose gradients it therefore does not average.
        self.unsharded = {index for index in self.held if not (self.is_fsdp and _is_sharded(self.parameters[index]))}
        self._expert_parameters: set[nn.Parameter] = self.experts.parameters() if self.experts else set()
        #: This stage's parameters that are split over the expert ranks.
        self.of_experts = {index for index in self.held if self.parameters[index] in self._expert_parameters}
        #: For each parameter, the number of stages that use it.
        self.stage_counts = [sum(name in names for names in holdings) for name in self.names]
        #: Parameters that this stage shares with others, with the group in which to add up their gradients.
        self.ties = self._find_ties(holdings)
        own = (*self.root.modules(), *(self.parameters[index] for index in self.held))
        staged = [part for stage in stages for part in (*stage.modules(), *stage.parameters())]
        self._in_other_stages = set(map(id, staged)) - set(map(id, own))
        if len(stages) > 1:
            self.model.register_forward_pre_hook(partial(_refuse_call_in_pipeline, self.root))

    def _cut(self, parts: Parts) -> Sequence[nn.Module]:
        count = self.strategy.plan.parallel.pipeline_stage
        transformer = find_transformer(self.model)
        if parts.stages is None and transformer is not None:
            return model_stages.split(self.model, transformer, count, balance)
        return parts.split(self.model, count)

    def _build(self, source: ModelSource) -> tuple[nn.Module, weights.Values | None]:
        """Return the model, and its parameters' values if they were left on the meta device."""
        values = None
        if self.is_split and not isinstance(source, nn.Module):
            model, values = weights.build_on_meta_device(self.strategy, source)
        else:
            model = source if isinstance(source, nn.Module) else weights.build_whole(source)
            weights.require_same(self.strategy, model)
            if self.is_split or self.strategy.plan.parallel.zero_stage:
                require_separate_memory(self.strategy, model)
            copy_from_main(model.parameters(), self.strategy.device)
        copy_from_main(model.buffers(), self.strategy.device)
        return model, values

    def _split(self, parts: Parts, held: set[str], has_values: bool) -> None:
        strategy = self.strategy
        plan = self.strategy.plan
        options = self.options
        classes = options.units if parts.units is None and options.units else parts.units
        parts = dataclasses.replace(parts, units=classes, recompute=parts.recompute or options.recompute)
        if plan.parallel.context_parallel > 1:
            group = Mesh.shared(strategy.device.type, plan).get_group("context")
            units = parts.find_units(self.model)
            context.split_tokens(self.model, self.root, units, group, plan.parallel.model_parallel, has_values)
        if options.compile and isinstance(self.root, Stage) and not parts.find_units(self.model):
            for layer in self.root.held:  # a pipeline never calls the model itself
                compiling.compile_unit(layer, is_tensor_parallel=plan.parallel.model_parallel > 1)
        elif options.compile:
            parts.apply_compile(self.model, is_tensor_parallel=plan.parallel.model_parallel > 1)
        parts.apply_recompute(self.model)
        for name, parameter in self._slots.parameters().items():
            if name not in held:
                weights.move_to_meta_device(parameter)
        if plan.parallel.model_parallel > 1:
            mesh = self.mesh["model"]
            sharding.split_tensors(self.model, self._tensor_plan(parts, mesh.size()), mesh, self._slots)
        if plan.parallel.model_parallel * plan.parallel.context_parallel > 1:
            self._draw_alike()
        if plan.parallel.expert_parallel > 1:
            self.experts = Experts(self.model, plan, self.mesh)
        if self.is_fsdp:
            units = parts.find_units(self.model)
            sharding.shard(self.root, units, self.experts, self._slots, self.mesh, plan, self.casts_parameters)

    def _draw_alike(self) -> None:
        """Ranks that share a batch repeat whatever is not split, and would drift apart with different dropout masks."""
        strategy = self.strategy
        parallel = strategy.plan.parallel
        rank = dist.get_rank()
        first = rank - rank % (parallel.model_parallel * parallel.context_parallel)  # they are neighbours
        states = strategy.all_gather(randomness.capture(strategy.device))[first]
        randomness.restore({name: states[name] for name in ("cpu", strategy.device.type)}, strategy.device)

    def shard_group_of(self, parameter: nn.Parameter) -> dist.ProcessGroup:
        """The ranks between which ZeRO divides the state of this rank's part of a parameter."""
        if self.experts and parameter in self._expert_parameters:
            return self.experts.mesh.get_group("shard")
        return self.mesh.get_group("shard")

    def _tensor_plan(self, parts: Parts, ranks: int) -> Mapping[str, str | ParallelStyle] | None:
        transformer = find_transformer(self.model)
        if transformer is None or parts.tensor_plan not in (None, getattr(transformer, "tp_plan", None)):
            return parts.tensor_plan
        from distcore_torch.huggingface import tensor_plan

        return tensor_plan.derive(self.model, transformer, ranks)

    def _find_ties(self, holdings: Sequence[set[str]]) -> list[tuple[dist.ProcessGroup, list[int]]]:
        shared = defaultdict(list)
        ties = []
        for index, name in enumerate(self.names):
            if self.stage_counts[index] > 1:
                shared[tuple(stage for stage, names in enumerate(holdings) if name in names)].append(index)
        for stages, tied in shared.items():
            ranks = [[line[stage] for stage in stages] for line in self.strategy.plan.layout.groups("pipeline")]
            make = partial(dist.new_subgroups_by_enumeration, ranks, timeout=self.strategy.group_timeout)
            group, _ = shared_groups.get(("ties", repr(ranks), self.strategy.group_timeout), make)
            if group is not None:
                ties.append((group, tied))
        return ties

    def state(self) -> tuple[State, State]:
        """Return the model's state, and this stage's part of it. Buffers are copied from data rank 0, as under DDP."""
        whole = self.model.state_dict(keep_vars=True)
        modules = dict(self.model.named_modules(remove_duplicate=False))
        own = {}
        for name, value in whole.items():
            holder = value if isinstance(value, nn.Parameter) else modules.get(name.rpartition(".")[0])
            if id(holder) not in self._in_other_stages:
                own[name] = value
        buffers = [value for value in own.values() if torch.is_tensor(value) and not isinstance(value, nn.Parameter)]
        copy_from_main(buffers, self.strategy.device, self.mesh.get_group("data"))
        return whole, own

    def stored_state(self) -> tuple[State, State]:
        """Like ``state``, with each tied parameter once."""
        whole, own = self.state()
        aliases = {name for name, value in whole.items() if self._is_alias(name, value)}
        return _without(whole, aliases), _without(own, aliases)

    def _is_alias(self, name: str, value: object) -> bool:
        return isinstance(value, nn.Parameter) and self.name_of.get(value, name) != name


def _without(state: Mapping[str, object], names: set[str]) -> State:
    return {name: value for name, value in state.items() if name not in names}


def _is_sharded(parameter: torch.Tensor) -> bool:
    return is_dtensor(parameter) and "shard" in (parameter.device_mesh.mesh_dim_names or ())


def _move(module: nn.Module, device: torch.device) -> None:
    """Move one module's own tensors. ``Module.to`` would also replace a DTensor parameter."""
    for name, buffer in module.named_buffers(recurse=False):
        setattr(module, name, buffer.to(device))
    for parameter in module.parameters(recurse=False):
        if not is_dtensor(parameter):
            parameter.data = parameter.data.to(device)


def _refuse_call_in_pipeline(stage: nn.Module, *_: object) -> None:
    if isinstance(stage, model_stages.ModelStage) and stage.is_running:
        return
    raise distcore.DistcoreError(
        "with parallel.pipeline_stage, a rank holds only one stage of the model, so it cannot be called directly; "
        "use engine.predict()"
    )
