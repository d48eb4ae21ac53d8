"""Find out whether an optimizer makes the same update on divided parameters as on whole ones, by trying both.

A rule that looks beyond one element, such as Prodigy's step size or LAMB's trust ratio, would otherwise see only what
its rank holds, and train other weights without any error. Such a rule may take effect only after many steps, so the
trial also looks at the statistics that the optimizer keeps, and at its operations.
"""

from __future__ import annotations

import math
import os
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

import distcore
from distcore_torch.checkpoint.optimizers import capture
from distcore_torch.dtensors import is_dtensor, local
from distcore_torch.optimizers import stand_ins
from distcore_torch.optimizers.copies import copy_with
from distcore_torch.optimizers.operations import Operations
from distcore_torch.optimizers.stand_ins import Divide, Division, StandIn, Tensors
from distcore_torch.optimizers.stepping import parameters_of, step

if TYPE_CHECKING:
    from distcore_torch.strategy.group import ProcessGroupStrategy

#: The size of each step's gradients. A rule may act only while they grow, or only once they shrink.
_GRADIENT_SIZES = (1.0, 2.0, 4.0, 8.0, 0.5, 0.1)
#: How often those gradients are given to an optimizer that only gathers statistics in its first steps.
_ROUNDS_AFTER_A_WAIT = 3
#: Small weights and a rate of at least this keep the updates far above the weights' rounding.
_WEIGHT_SIZE = 1e-2
_LEAST_RATE = 1e-2
#: As a share of the update. An optimizer that computes in half precision, as Muon does, rounds partial sums there.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 0.15

_ALLOW_UNTRIED = "DISTCORE_ALLOW_UNTRIED_OPTIMIZER"
_WHAT_A_RANK_HOLDS: dict[Division, str] = {
    "parameters": "only some of the parameters, as under ZeRO stage 1 and in a pipeline",
    "rows": "a shard of each parameter, as under FSDP2 and tensor parallelism",
    "flat": "a flat slice of the parameters, as under DeepSpeed's ZeRO and half precision",
}


def require_same_update(
    optimizer: Optimizer,
    strategy: ProcessGroupStrategy,
    division: Division,
    names: Mapping[Any, str] | None = None,
) -> None:
    """Refuse, on every rank, an optimizer that a layout would make fail or update wrongly. It is a collective.

    It steps copies of the optimizer on small tensors, and leaves the optimizer and the random generators as they were.

    Args:
        optimizer: As the script made it, before any parameter is taken out of it or replaced.
        strategy: The job's strategy.
        division: What a rank's optimizer gets. With ``"parameters"``, some of them, each whole. With ``"rows"``, the
            DTensors that it holds now. With ``"flat"``, a slice of each group's parameters laid end to end.
        names: The parameters' names, for the message.
    """
    with _unnoticed(strategy.device):
        trial = _Trial(optimizer, strategy, stand_ins.choose(optimizer))
        fault = trial.fault_under(division)
        if fault and trial.has_failed and division == "rows":
            culprit = trial.first_to_fail(division)
            if culprit is not None:
                fault = f"{fault}, on {(names or {}).get(culprit, 'a parameter')} of shape {list(culprit.shape)}"
        needs_every_parameter = division == "parameters" or trial.fault_under("parameters") is not None
    name = type(optimizer).__name__
    verdicts = strategy.all_gather((fault, needs_every_parameter))
    faults = [fault for fault, _ in verdicts if fault]
    if faults:
        if any(needs for _, needs in verdicts):
            layout = "the backend torch with parallel.zero_stage 0, and no model_parallel or pipeline_stage"
        else:
            layout = "the backend torch with parallel.zero_stage 0 or 1, and no model_parallel"
        message = f"where a rank holds {_WHAT_A_RANK_HOLDS[division]}, {name} {faults[0]}"
        hint = f"train it on {layout}; or use an element-wise optimizer, such as AdamW"
        if trial.obstacle:
            hint += f"; or, if this one is, set {_ALLOW_UNTRIED}=1 and check the job with `distcore verify`"
        raise distcore.ConfigError(distcore.Finding.error("unsupported-setting", "make_optimizer", message, hint))


@contextmanager
def _unnoticed(device: torch.device) -> Iterator[None]:
    devices = [] if device.type == "cpu" else [device]
    with (
        torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"),
        torch.compiler.set_stance("force_eager"),  # a compiled step would be compiled for these shapes too
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


class _Result(NamedTuple):
    """What a few steps have made."""

    weights: Tensors
    #: The single numbers in each parameter's state and group, by the id of the parameter and their key.
    statistics: dict[tuple[int, str], float]
    #: What the optimizer's ``state_dict`` has beside its parameters' state.
    own_state: Mapping[str, object]


class _Trial:
    """The optimizer's result on whole stand-ins, with which its result on divided ones is compared."""

    def __init__(self, optimizer: Optimizer, strategy: ProcessGroupStrategy, chosen: Sequence[StandIn]) -> None:
        self._optimizer = optimizer
        self._strategy = strategy
        self._stand_ins = chosen
        #: Why the optimizer does not step even whole stand-ins, if it does not.
        self.obstacle: str | None = None
        #: Whether the last division made it raise an error.
        self.has_failed = False
        # An optimizer may have kernels only for the host, or take only sparse gradients.
        for device, is_sparse in (strategy.device, False), (torch.device("cpu"), False), (strategy.device, True):
            start, *gradients = _draw(chosen, device)
            self._start: Tensors = start
            self._gradients: list[Tensors] = gradients
            self._is_sparse: bool = is_sparse
            try:
                self._run_whole()
                if all(weight.equal(self._start[key]) for key, weight in self._expected.weights.items()):
                    self._gradients *= _ROUNDS_AFTER_A_WAIT
                    self._run_whole()
                self._repeated = self._run(dict, _step_all)  # it differs where the optimizer adds noise
            except Exception as error:
                self.obstacle = self.obstacle or _summary(error)
            else:
                self.obstacle = None
                self._tolerance = _HALF_PRECISION_TOLERANCE if self._operations.has_rounding else _TOLERANCE
                return

    def _run_whole(self) -> None:
        with Operations() as self._operations:
            self._expected = self._run(dict, _step_all)

    def fault_under(self, division: Division) -> str | None:
        """What goes wrong on this rank, as the end of a sentence about the optimizer."""
        if self.obstacle and os.environ.get(_ALLOW_UNTRIED) == "1":
            return None
        if self.obstacle:  # most likely it depends on its parameters' shapes or order
            return f"may make another update, and cannot be tried, since it fails on small tensors ({self.obstacle})"
        if division != "rows" and self._operations.collective:  # on parts that differ, it would hang or abort
            return f"cannot make its own {self._operations.collective}() between the ranks"
        if division == "flat" and self._operations.reduction:
            return f"makes another update than it does in one process, since it reduces ({self._operations.reduction})"
        if _cannot_be_saved(self._expected.own_state, division):
            return "cannot be saved, since its state_dict() holds more than its parameters' state"
        divide = self._divider(division)
        try:
            result = self._run(divide, _step_each_group if division == "flat" else _step_all)
        except Exception as error:
            self.has_failed = True
            return f"fails ({_summary(error)})"
        if self._has_other_weights(result, divide) or (division != "flat" and self._has_other_statistics(result)):
            return "makes another update than it does in one process, since its rule is not element-wise"
        return None

    def _has_other_weights(self, result: _Result, divide: Divide) -> bool:
        start = divide(self._start)
        expected = divide(self._expected.weights)
        repeated = divide(self._repeated.weights)
        for parameter, weight in result.weights.items():
            wanted = local(expected[parameter])
            update = _distance(wanted, start[parameter])
            noise = _distance(wanted, repeated[parameter])
            rounding = len(self._gradients) * torch.finfo(wanted.dtype).eps * float(wanted.norm())
            if _distance(wanted, weight) > self._tolerance * update + 4 * noise + rounding:
                return True
        return False

    def _has_other_statistics(self, result: _Result) -> bool:
        for key, expected in self._expected.statistics.items():
            is_comparable = key in result.statistics and expected == self._repeated.statistics.get(key)
            if is_comparable and not math.isclose(result.statistics[key], expected, rel_tol=self._tolerance):
                return True
        return False

    def first_to_fail(self, division: Division) -> torch.Tensor | None:
        """The first parameter whose stand-in makes the optimizer raise an error by itself."""
        for stand_in in self._stand_ins:
            trial = _Trial(self._optimizer, self._strategy, [stand_in])
            if trial.fault_under(division) and trial.has_failed:
                return stand_in.parameter
        return None

    def _divider(self, division: Division) -> Divide:
        rank = self._strategy.environment.global_rank or 0
        return stand_ins.divider(division, self._stand_ins, rank, self._strategy.plan.world_size)

    def _run(self, divide: Divide, take_step: Callable[[Optimizer], None]) -> _Result:
        """Take a few steps with a copy of the optimizer."""
        weights: Tensors = {key: torch.nn.Parameter(value.clone()) for key, value in divide(self._start).items()}
        optimizer = copy_with(self._optimizer, weights)
        for group in optimizer.param_groups:
            if isinstance(group.get("lr"), int | float | torch.Tensor):
                # A warm-up may have set it to 0. Some optimizers take only one rate for all groups.
                group["lr"] += max(float(group.get("initial_lr", group["lr"])), _LEAST_RATE) - float(group["lr"])
        train = getattr(optimizer, "train", None)
        if callable(train):  # a schedule-free optimizer steps only in that mode
            train()
        for gradients in self._gradients:
            for parameter, gradient in divide(gradients).items():
                weights[parameter].grad = gradient.to_sparse(1) if self._is_sparse else gradient.clone()
            take_step(optimizer)
        names: dict[Any, str] = {weight: str(number) for number, weight in enumerate(weights.values())}
        own_state = capture(optimizer, names).own if hasattr(optimizer, "state_dict") else {}
        results = {parameter: weight.detach() for parameter, weight in weights.items()}
        return _Result(results, _statistics(optimizer, weights), own_state)


def _statistics(optimizer: Optimizer, weights: Tensors) -> dict[tuple[int, str], float]:
    """A DTensor is left out, since it may hold a partial sum that is completed when it is used."""
    group_of = {weight: group for group in optimizer.param_groups for weight in group["params"]}
    statistics = {}
    for parameter, weight in weights.items():
        state = getattr(optimizer, "state", {}).get(weight)
        entries = {**group_of.get(weight, {}), **(state if isinstance(state, dict) else {})}
        for key, value in entries.items():
            is_one_element = isinstance(value, torch.Tensor) and value.numel() == 1 and not is_dtensor(value)
            if is_one_element or isinstance(value, float):
                statistics[id(parameter), key] = float(value)
    return statistics


def _cannot_be_saved(own_state: Mapping[str, object], division: Division) -> bool:
    """A checkpoint puts the ranks' states together by parameter. Under ZeRO, single numbers are the same on all."""
    if division == "flat":
        return any(isinstance(value, torch.Tensor) and value.ndim for value in tree_leaves(own_state))
    return division == "parameters" and bool(own_state)


def _step_all(optimizer: Optimizer) -> None:
    step(optimizer, has_dtensors=any(map(is_dtensor, parameters_of(optimizer))))


def _step_each_group(optimizer: Optimizer) -> None:
    """ZeRO shows the optimizer one group at a time, so a count or a sum that spans the groups goes wrong."""
    groups = optimizer.param_groups
    for group in groups:
        if group["params"]:
            optimizer.param_groups = [group]  # as ZeRO does, which a wrapper may not pass on
            optimizer.step()
    optimizer.param_groups = groups


def _draw(chosen: Sequence[StandIn], device: torch.device) -> list[Tensors]:
    """Return the initial weights, and then each step's gradients.

    The gradients differ in size between tensors, rows and steps, and keep their direction more in some tensors than in
    others. So any statistic of a part differs from that of the whole.
    """
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    drawn: list[Tensors] = [{} for _ in range(1 + len(_GRADIENT_SIZES))]
    for number, stand_in in enumerate(chosen):
        shape = stand_in.shape
        rows = [size if dimension == 0 else 1 for dimension, size in enumerate(shape)]
        size = (0.5 * normal(*rows) + 0.5 * normal()).exp()
        direction = normal(*shape)
        values = [_WEIGHT_SIZE * normal(*shape)]
        for factor in _GRADIENT_SIZES:
            values.append((direction + normal(*shape) / (1 + number % 3)) * size * factor)
        for tensors, value in zip(drawn, values, strict=True):
            tensors[stand_in.parameter] = value.to(device)
    return drawn


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((local(first) - local(second)).norm())


def _summary(error: Exception) -> str:
    first_line = textwrap.shorten(str(error).strip().partition("\n")[0], 120, placeholder=" ...")
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
