"""The object that attaches the corrections to one of DeepSpeed's engines."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

import distcore
from distcore_deepspeed.guard.edits import WeightEditTracker
from distcore_deepspeed.guard.joined import JoinedOptimizer
from distcore_deepspeed.guard.state import WEIGHTS, FlatOptimizerState, Group, ParameterState, State
from distcore_deepspeed.internals import lifecycle, updates
from distcore_deepspeed.internals.backward_reduction import Stage2Reduction, Stage3Reduction
from distcore_deepspeed.internals.forward_edits import EditsInForward
from distcore_deepspeed.internals.module_calls import check_module_calls
from distcore_deepspeed.internals.patching import require, require_tested_release
from distcore_deepspeed.internals.post_hooks import LatePostHooks
from distcore_deepspeed.internals.reduction import Reduction, StepReduction
from distcore_deepspeed.internals.shards import Shards, explaining_shape_errors, showing_shapes
from distcore_deepspeed.internals.slices import Master, find_masters, is_on_nvme, is_partitioned, shape_of
from distcore_torch import ProcessGroupStrategy, require_same_update

#: The attribute under which an engine keeps its guard.
_GUARD = "distcore_guard"
_REDUCTIONS: dict[int, type[Reduction]] = {0: StepReduction, 1: StepReduction, 2: Stage2Reduction, 3: Stage3Reduction}


class ZeroGuard:
    """Corrects what ``deepspeed.initialize`` returned for a model and an optimizer. Make it on every rank, right away.

    From then on, ranks may use different parameters; a parameter with no gradient is left as it is; edits of the
    weights between steps are kept; and under ZeRO a step whose gradient is not finite is skipped.

    Args:
        engine: DeepSpeed's engine.
        strategy: The job's strategy.
        members: The optimizer's parameters, frozen ones included, as they were before ``deepspeed.initialize``.
        names: In a pipeline, the name of every parameter that any stage trains, in one order on all ranks.
        given_groups: Returns the groups that DeepSpeed was given, where the optimizer has others between steps.
    """

    def __init__(
        self,
        engine: deepspeed.DeepSpeedEngine,
        strategy: ProcessGroupStrategy,
        members: Iterable[nn.Parameter] = (),
        *,
        names: Mapping[nn.Parameter, str] | None = None,
        given_groups: Callable[[], list[Group]] | None = None,
    ) -> None:
        require_tested_release()
        self._engine = engine
        vars(engine)[_GUARD] = self
        self._is_attached = True
        self._hook: RemovableHandle | None = None
        self._strategy = strategy
        self.is_on_nvme = is_on_nvme(engine)
        masters = find_masters(engine)
        self._optimizer: torch.optim.Optimizer = require(engine, "basic_optimizer")
        self.masters = [_with_own_optimizer(master) for master in masters]
        self._master_of = {parameter: master for master in self.masters for parameter in master.slices}
        self._left_out = [parameter for parameter in members if parameter not in self._master_of]
        self._names = names or {
            parameter: name for name, parameter in engine.module.named_parameters() if parameter in self._master_of
        }
        stage = engine.zero_optimization_stage()
        self.reduction = _REDUCTIONS[stage](engine, strategy, list(self._names))
        self.shards = Shards(engine) if stage == 3 else None
        self._edits_in_forward = EditsInForward(engine) if stage == 3 else None
        self._calls = check_module_calls(engine, strategy)
        self.state = FlatOptimizerState(self.masters, stepped={master.optimizer for master in masters})
        self._edits = WeightEditTracker([] if self.is_on_nvme else self.masters, is_sharded=self.shards is not None)
        updates.skip_non_finite_steps(engine)
        updates.skip_scaling_by_one(engine)
        updates.copy_back_only_if(engine, self.state.is_stepped_whole)
        self._next_scale = 1.0
        self._take_step = updates.replace_update(engine, self._step)
        self._given_groups = given_groups or (lambda: self._optimizer.param_groups)
        optimizers = list(dict.fromkeys(master.optimizer for master in self.masters))
        is_flat = any(master.is_flat for master in self.masters)
        self._post_hooks = LatePostHooks(optimizers if is_flat else [], self.state.owns_hook)
        self._mode_methods = [
            (optimizer, name)
            for optimizer in optimizers
            for name in ("train", "eval")
            if callable(getattr(optimizer, name, None))
        ]
        for optimizer, name in self._mode_methods:
            setattr(optimizer, name, functools.partial(self._switch_mode, getattr(optimizer, name)))

    @staticmethod
    def require_elementwise(optimizer: torch.optim.Optimizer, strategy: ProcessGroupStrategy) -> None:
        """Refuse an optimizer that would update ZeRO's flat slices wrongly. Call it before ``deepspeed.initialize``."""
        with showing_shapes(parameter for group in optimizer.param_groups for parameter in group["params"]):
            require_same_update(optimizer, strategy, "flat")

    def explaining_errors(self) -> AbstractContextManager[None]:
        """The context for a backward pass, which at stage 3 names the cause if it meets a partitioned parameter."""
        return explaining_shape_errors() if self.shards else nullcontext()

    def scale_next_update(self, factor: float) -> None:
        """Have the next update multiply the accumulated gradients by ``factor``, before it clips them."""
        self._next_scale = factor

    def _step(self, *arguments: object, **keywords: object) -> None:
        self.reduction.ensure_complete()
        self.keep_edits()
        self.state.begin_update(unused=self._names.keys() - self.reduction.used)
        self.reduction.end_step()
        if self._calls:
            self._calls.end_step()
        scale = self._next_scale
        self._next_scale = 1.0
        freed = updates.already_freed(self._engine) if self.shards else nullcontext()
        with freed, updates.gradients_scaled(self._engine, scale), self._post_hooks.held_back():
            self._take_step(*arguments, **keywords)
        self._edits.note_weights()
        if self.shards:
            self.shards.gather_small()  # DeepSpeed leaves this out after a skipped step
            self.shards.note_versions()
        if not updates.was_skipped(self._engine):
            self._post_hooks.call()

    def _switch_mode(self, method: Callable[..., object], *arguments: object, **keywords: object) -> object:
        """Call ``train`` or ``eval``, by which a schedule-free optimizer swaps in other weights. It is a collective."""
        if self.is_on_nvme:
            raise distcore.DistcoreError(
                "the optimizer's train() and eval() change the weights, which offload to NVMe does not allow; "
                "offload to cpu instead"
            )
        self.keep_edits()
        with self.state.showing_masters(self._given_groups(), as_for_a_step=True):
            result = method(*arguments, **keywords)
        self.copy_masters_to_model()
        return result

    def copy_masters_to_model(self) -> None:
        """Set the model's weights from the master weights, as an update does. It is a collective."""
        if is_partitioned(self._engine) and not self.shards:
            updates.gather_weights(self._engine)
        else:
            for master in self.masters:
                assert master.weights is not None
                master.weights.data.copy_(master.tensor.data)
        self._edits.note_weights()
        if self.shards:
            self.shards.note_new_weights()

    def detach(self) -> None:
        """Remove what is attached to the model and the optimizer, which another engine is to take over."""
        self._is_attached = False
        if self._hook is not None:
            self._hook.remove()
        if self._edits_in_forward is not None:
            self._edits_in_forward.remove_hooks()
        self.reduction.detach()
        self.state.remove_hooks()
        for optimizer, name in self._mode_methods:
            delattr(optimizer, name)

    @staticmethod
    def retire(engines: Sequence[deepspeed.DeepSpeedEngine]) -> None:
        """Take engines, and the guards of those that have one, off a model that another engine is to take over."""
        for engine in engines:
            guard = vars(engine).get(_GUARD)
            if guard is not None:
                guard.keep_edits()
                guard.detach()
                if guard.shards:
                    guard.shards.hide()
        lifecycle.destroy(*engines)

    def show_shards(self) -> None:
        """At stage 3, let the script edit this rank's shard of each large parameter. It is a collective."""
        shards = self.shards
        if shards:
            shards.show()
            # A lambda, since copy.deepcopy(model) would copy the engine along with a bound method.
            keep = torch.compiler.disable(lambda *_: shards.keep_assignments())
            self._hook = self._engine.module.register_forward_pre_hook(keep, prepend=True)

    @contextmanager
    def checkpointing(self, keeps_edits: bool = True) -> Iterator[None]:
        """The context for DeepSpeed's own ``save_checkpoint`` and ``load_checkpoint``. It is a collective.

        Args:
            keeps_edits: False where the script may have swapped in other weights, and is about to swap them out.
        """
        if not self._is_attached:
            yield
            return
        if keeps_edits:
            self.keep_edits()
        if self.shards:
            self.shards.hide()
        yield
        if self.shards:
            self.shards.show()
            self.shards.note_new_weights()

    def keep_edits(self) -> None:
        """Copy edits of the weights to the master weights, as each update does. At stage 3 it frees the parameters."""
        if self.shards:
            self.shards.refuse_lost_edits()
            self.shards.release()
            self.shards.settle_assignments()
        self._edits.keep()

    def require_no_new_parameters(self) -> None:
        """Refuse a parameter that was thawed, or added to the optimizer, after DeepSpeed took the optimizer over."""
        masters = {master.tensor for master in self.masters}
        held = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        for parameter in (*self._left_out, *held):
            if parameter.requires_grad and parameter not in masters and shape_of(parameter).numel():
                names = {known: name for name, known in self._engine.module.named_parameters()}
                raise distcore.DistcoreError(
                    f"{names.get(parameter, 'a parameter')} was thawed or added to the optimizer after DeepSpeed was "
                    "initialised, so it would never be trained; give it to the optimizer from the start and freeze it "
                    "only after DeepSpeed is initialised, or train with strategy.engine()"
                )

    def set_master_weights(self, values: MutableMapping[nn.Parameter, torch.Tensor]) -> None:
        """Give the master weights rank 0's values from before they were rounded. It empties ``values`` as it goes."""
        for parameter in self._names:
            if parameter not in values:
                continue
            whole = values.pop(parameter).to(self._strategy.device, torch.float32).contiguous()
            dist.broadcast(whole, 0)
            if self.is_on_nvme:
                padding = -whole.numel() % dist.get_world_size()
                padded = nn.functional.pad(whole.view(-1), (0, padding))
                deepspeed.utils.safe_set_local_fp32_param(
                    parameter, padded.chunk(dist.get_world_size())[dist.get_rank()]
                )
            elif parameter in self._master_of:
                master = self._master_of[parameter]
                self.state.restore_tensors(master, parameter, ParameterState({0: {WEIGHTS: whole.view(-1)}}))
        values.clear()

    def master_of(self, parameter: nn.Parameter) -> Master | None:
        """The master tensor in which a parameter lies, if it is trained here."""
        return self._master_of.get(parameter)

    def _assemble(self, parameter: nn.Parameter, own: ParameterState, key: str) -> torch.Tensor:
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        whole = own.copy_to(
            torch.zeros(shape_of(parameter).numel(), dtype=dtype, device=self._strategy.device), key=key
        )
        if is_partitioned(self._engine):
            dist.all_reduce(whole, group=self._engine.seq_data_parallel_group)
        return whole

    def take_over(self, states: Mapping[nn.Parameter, ParameterState]) -> None:
        """Continue from the ``state.own_states()`` of an earlier engine for this model. It is a collective."""
        own = {
            self._names[parameter]: (state.keys, _on_host(state.scalars))
            for parameter, state in states.items()
            if state.pieces and parameter in self._names
        }
        outlines = {name: outline for part in self._strategy.all_gather(own) for name, outline in part.items()}
        for master in self.masters:
            scalars: dict[nn.Parameter, State | None] = dict.fromkeys(master.slices)
            for parameter in master.slices:
                if parameter in states and parameter in self._names:
                    keys, scalars[parameter] = outlines[self._names[parameter]]
                    whole = {key: self._assemble(parameter, states[parameter], key) for key in keys}
                    self.state.restore_tensors(master, parameter, ParameterState({0: whole}, scalars[parameter]))
            self.state.restore_scalars(master, scalars)

    def state_dict(self) -> dict[str, State | None]:
        """The step counts that DeepSpeed's checkpoint lacks, where parameters have been unused. It is a collective."""
        own = {
            self._names[parameter]: _on_host(state)
            for parameter, state in self.state.separate_scalars().items()
            if parameter in self._names
        }
        return {name: state for part in self._strategy.all_gather(own) for name, state in part.items()}

    def load_state_dict(self, saved: Mapping[str, State | None]) -> None:
        """Call it after DeepSpeed has loaded its own checkpoint."""
        scalars = {parameter: saved[name] for parameter, name in self._names.items() if name in saved}
        for master in self.masters:
            self.state.restore_scalars(master, scalars)


def _with_own_optimizer(master: Master) -> Master:
    """The master with the optimizer that keeps its state, where DeepSpeed was given several as one."""
    if not isinstance(master.optimizer, JoinedOptimizer):
        return master
    return dataclasses.replace(master, optimizer=master.optimizer.owner_of(master.optimizer.param_groups[master.group]))


def _on_host(scalars: State | None) -> State | None:
    if scalars is None:
        return None
    return {key: value.cpu() if isinstance(value, torch.Tensor) else value for key, value in scalars.items()}
