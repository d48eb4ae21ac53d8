"""The Engine on torch's own DDP, FSDP2, DTensor and pipeline schedules."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

import distcore
from distcore import MicroBatch
from distcore_torch.checkpoint import randomness
from distcore_torch.dtensors import is_spread, local
from distcore_torch.engine import gradients, sharding, weights
from distcore_torch.engine.base import Engine
from distcore_torch.engine.parts import refuse

if TYPE_CHECKING:
    from distcore_torch.checkpoint.writing import BackgroundWriter


class _Around(nn.Module):  # type: ignore[misc]
    """What DDP wraps, so that the loss function gets the model itself, with all of its methods."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class TorchEngine(Engine):
    """Every layout of the ``torch`` backend."""

    _ddp: Any = None
    _pipeline: Any = None
    _background: BackgroundWriter | None = None
    _owners: gradients.Owners | None = None

    def lay_out(self, model: Any) -> None:
        strategy, plan, mesh = self.strategy, self.strategy.plan, self.strategy.native
        parallel, device = plan.parallel, strategy.device
        self._is_fsdp = parallel.zero_stage > 1
        self._is_split = self._is_fsdp or parallel.model_parallel > 1 or parallel.pipeline_stage > 1
        self._is_fp16 = plan.precision == "fp16"
        self.losses.scale, self._good_steps = 2.0**16 if self._is_fp16 else 1.0, 0
        values = None
        if self._is_split and not isinstance(model, nn.Module):
            model, values = self.build_on_meta_device(model)
        else:
            model = model if isinstance(model, nn.Module) else model()
            self.require_same_model(model)
            weights.copy_from_main(list(model.parameters()), device)
        weights.copy_from_main(list(model.buffers()), device)
        self.model = model
        stages = self.parts.split(model, parallel.pipeline_stage) if parallel.pipeline_stage > 1 else [model]
        self._root = stages[mesh.get_local_rank("pipeline")]
        slots = sharding.Slots(model, stages)
        holdings, held = [slots.within(stage) for stage in stages], slots.within(self._root)
        self._split(slots, held)
        parameters = slots.parameters()
        if values is not None:
            weights.fill(parameters, held, values, device, "cpu" if parallel.offload == "cpu" else device)
        if not self._is_fsdp:
            for module in self._root.modules():
                _move(module, device)
        self._names = {parameter: name for name, parameter in parameters.items()}
        self._held = [parameter for name, parameter in parameters.items() if name in held]
        self._foreign = {id(each) for stage in stages for each in (*stage.modules(), *stage.parameters())}
        self._foreign -= {id(each) for each in (*self._root.modules(), *self._held)}
        self._find_ties(parameters, holdings)
        self._adopt(self.create_optimizer(model))
        self._wrap()

    def _split(self, slots: sharding.Slots, held: set[str]) -> None:
        strategy, plan, parts = self.strategy, self.strategy.plan, self.parts
        if parts.units is None and plan.options.units:
            parts = dataclasses.replace(parts, units=plan.options.units)
        dataclasses.replace(parts, recompute=parts.recompute or plan.options.recompute).apply_recompute(self.model)
        units = parts.find_units(self.model)
        for name, parameter in slots.parameters().items():
            if name not in held:
                weights.move_to_meta_device(parameter)
        if plan.parallel.model_parallel > 1:
            mesh = strategy.native["model"]
            sharding.split_tensors(self.model, parts.tensor_plan, mesh, slots)
            # These ranks repeat whatever is not split, and would drift apart with different dropout masks.
            states = strategy.all_gather(randomness.capture(strategy.device))[int(mesh.mesh[0])]
            randomness.restore({name: states[name] for name in ("cpu", strategy.device.type)}, strategy.device)
        if self._is_fsdp:
            sharding.shard(self._root, units, slots, strategy.native, plan)

    def _find_ties(self, parameters: Mapping[str, Any], holdings: Sequence[set[str]]) -> None:
        """For each set of stages that share parameters, a group in which to add up their gradients."""
        shared = defaultdict(list)
        for name, parameter in parameters.items():
            if len(stages := tuple(stage for stage, names in enumerate(holdings) if name in names)) > 1:
                shared[stages].append(parameter)
        self._ties = []
        self._stages_holding: dict[Any, int] = {}
        for stages, tied in shared.items():
            ranks = [[line[stage] for stage in stages] for line in self.strategy.plan.layout.groups("pipeline")]
            if (group := dist.new_subgroups_by_enumeration(ranks)[0]) is not None:
                self._ties.append((group, tied))
                self._stages_holding |= dict.fromkeys(tied, len(stages))

    def _adopt(self, optimizer: Any) -> None:
        given = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if given - self._names.keys():
            hint = "take the parameters from make_optimizer's argument, and put any others in the model"
            refuse("make_optimizer", "the optimizer holds a parameter that the prepared model lacks", hint)
        self._trained = own = [parameter for parameter in self._held if parameter in given]
        if self.strategy.plan.parallel.zero_stage == 1:
            self._owners = gradients.Owners(self._trained, self.strategy.native.get_group("shard"))
            own = self._owners.own
        gradients.narrow(optimizer, own)
        ranks = self.strategy.plan.world_size // self.strategy.plan.parallel.pipeline_stage if self._is_split else 1
        self._copies = [
            ranks // gradients.shares_of(each) * self._stages_holding.get(each, 1) for each in self._trained
        ]

    def _wrap(self) -> None:
        plan = self.strategy.plan
        #: What torch will not average over the data ranks by itself.
        self._unreduced = [each for each in self._trained if not (self._is_fsdp and each.ndim)]
        self._reduced_by_ddp: set[Any] = set()
        if plan.parallel.pipeline_stage > 1:
            from distcore_torch.engine.pipeline import Pipeline

            self._pipeline = Pipeline(self, self._root)
        elif not self._is_split and plan.world_size > 1:
            self._ddp = nn.parallel.DistributedDataParallel(
                _Around(self.model),
                init_sync=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=plan.options.find_unused_parameters,
            )
            self._known_to_ddp = {each for each in self._held if each.requires_grad}

    def run_micro_batches(self, micro_batches: Sequence[MicroBatch], is_training: bool) -> None:
        count = self.strategy.plan.parallel.micro_batch_num
        if self._pipeline is not None:
            for start in range(0, len(micro_batches), count):
                self._pipeline.run(micro_batches[start : start + count], is_training)
        elif not is_training:
            super().run_micro_batches(micro_batches, is_training)
        else:
            micro_batches = self.arrange_fillers(micro_batches)
            for number, micro in enumerate(micro_batches, 1):
                self._train_on(micro, is_last=number == len(micro_batches))

    def _train_on(self, micro: MicroBatch, is_last: bool) -> None:
        if self._is_fsdp and self.strategy.plan.parallel.zero_stage == 2:
            self._root.set_reshard_after_backward(is_last)
        if self._is_fsdp and self.strategy.plan.layout.size("replicate") > 1:
            self._root.set_requires_all_reduce(is_last)
        forward = partial(self.losses.of, self.model, micro)
        with nullcontext() if is_last or self._ddp is None else self._ddp.no_sync():
            with self.autocast():
                loss = forward() if self._ddp is None else self._ddp(forward)
            self.add_gradients(loss)
        if is_last and self._ddp is not None:
            self._reduced_by_ddp = self._known_to_ddp

    def add_gradients(self, loss: Any) -> None:
        loss.backward()

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def apply_gradients(self, scale: float) -> float:
        self._reduce()
        scale /= self.losses.scale
        by_copies = defaultdict(list)
        for parameter, copies in zip(self._trained, self._copies, strict=True):
            if parameter.grad is not None:
                by_copies[copies].append(local(parameter.grad))
        squares = [gradients.squared_norm(by_copies)]
        norm = math.sqrt((self.strategy._sum(squares) if self._is_split else squares)[0]) * scale
        if math.isfinite(norm):
            if limit := self.strategy.plan.gradient_clipping:
                scale *= min(limit / (norm + 1e-6), 1.0)
            for same in by_copies.values() if scale != 1 else ():
                for gradient in same:
                    gradient.mul_(scale)
            self._step_optimizer()
        if self._is_fp16:  # GradScaler's rule; its own verdict is each rank's, where a stage needs the job's
            self._good_steps = (self._good_steps + 1) % 2000 if math.isfinite(norm) else 0
            self.losses.scale *= 1 if self._good_steps else 2 if math.isfinite(norm) else 0.5
        for parameter in self._held:
            parameter.grad = None
        return norm

    def _reduce(self) -> None:
        device, group = self.strategy.device, self.strategy.native.get_group("data")
        if self.strategy.plan.parallel.model_parallel > 1:
            gradients.settle(self._trained)
        left = [each for each in self._unreduced if each.requires_grad and each not in self._reduced_by_ddp]
        gradients.add_up(left, group, device, group.size())
        self._reduced_by_ddp = set()
        for stages, tied in self._ties:
            gradients.add_up(tied, stages, device)

    def _step_optimizer(self) -> None:
        if self._is_fsdp or self.strategy.plan.parallel.model_parallel > 1:
            from torch.distributed.tensor.experimental import implicit_replication

            with implicit_replication():  # a foreach optimizer meets split and whole parameters in one list
                self.optimizer.step()
        else:
            self.optimizer.step()
        if self._owners is not None:
            self._owners.publish()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._entries()
        try:
            with super().evaluating():
                yield
        finally:
            self._reshard()

    def _reshard(self) -> None:
        """A forward pass with no backward leaves FSDP2's parameters gathered."""
        for module in self._root.modules() if self._is_fsdp else ():
            if hasattr(module, "reshard"):
                module.reshard()

    def _entries(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The model's state, and this stage's part of it. Buffers become those of data rank 0, as under DDP."""
        self._reshard()
        entries, modules = self.model.state_dict(keep_vars=True), dict(self.model.named_modules(remove_duplicate=False))
        own = {
            name: value
            for name, value in entries.items()
            if id(value if isinstance(value, nn.Parameter) else modules.get(name.rpartition(".")[0]))
            not in self._foreign
        }
        buffers = [value for value in own.values() if torch.is_tensor(value) and not isinstance(value, nn.Parameter)]
        weights.copy_from_main(buffers, self.strategy.device, self.strategy.native.get_group("data"))
        return entries, own

    def _stored_entries(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Like ``_entries``, with each tied parameter once."""
        entries, own = self._entries()
        aliases = {n for n, value in entries.items() if isinstance(value, nn.Parameter) and self._names[value] != n}
        return {n: entries[n] for n in entries if n not in aliases}, {n: own[n] for n in own if n not in aliases}

    def _to_save(self) -> dict[str, object]:
        from distcore_torch.checkpoint import state

        scale = (self.losses.scale, self._good_steps) if self._is_fp16 else None
        return state.flatten(self, self._stored_entries()[1], self._names, {"loss_scale": scale})

    def write_state(self, folder: Path) -> Iterable[Path]:
        from distcore_torch.checkpoint import writing

        return writing.write(folder, self._to_save())

    def start_writing_state(self, folder: Path) -> distcore.BackgroundWrite:
        from distcore_torch.checkpoint import writing

        self._background = self._background or writing.BackgroundWriter(self.strategy)
        return self._background.start(folder, self._to_save())

    def read_state(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        from distcore_torch.checkpoint import state

        entries, own = self._stored_entries()
        shapes = {name: value.shape if torch.is_tensor(value) else None for name, value in entries.items()}
        objects, loop, self._saved_group_of = state.load(self, folder, shapes, own, self._names)
        if objects:
            self.model.load_state_dict(objects, strict=False)
        if self._is_fp16 and loop["loss_scale"]:
            self.losses.scale, self._good_steps = loop["loss_scale"]

    def restore_scheduler(self, state: Any) -> None:
        from distcore_torch.checkpoint import groups

        super().restore_scheduler(groups.reorder_scheduler_state(state, self._saved_group_of))

    def full_state(self) -> dict[str, Any]:
        strategy, (entries, own) = self.strategy, self._entries()
        is_collector = strategy.data_rank == 0 and strategy.native.get_local_rank("model") == 0
        wholes: dict[int, Any] = {}
        for value in own.values():
            if torch.is_tensor(value) and id(value) not in wholes:
                whole = value.detach().to(strategy.device).full_tensor() if is_spread(value) else value.detach()
                wholes[id(value)] = whole.to("cpu", copy=True) if is_collector else None
        state = {name: wholes.get(id(value), value) for name, value in own.items() if is_collector}
        if self._pipeline is not None:
            parts: Any = [None] * strategy.plan.world_size if strategy.is_main else None
            dist.gather_object({} if strategy.is_main else state, parts, group=strategy._group(), dst=0)
            for part in parts or ():
                state = part | state
        return {name: state[name] for name in entries} if strategy.is_main else {}


def _move(module: Any, device: Any) -> None:
    """One module's own tensors. ``Module.to`` would also replace a tensor-parallel parameter."""
    for name, buffer in module.named_buffers(recurse=False):
        setattr(module, name, buffer.to(device))
    for parameter in module.parameters(recurse=False):
        if not is_spread(parameter):
            parameter.data = parameter.data.to(device)
