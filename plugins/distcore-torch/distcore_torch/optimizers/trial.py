"""Find out whether an optimizer makes the same update on divided parameters as on whole ones, by trying both.

A rule that looks beyond one element, such as Prodigy's step size or LAMB's trust ratio, would otherwise see only what
its rank holds, and train other weights without any error.
"""

from __future__ import annotations

import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

import distcore
from distcore_torch.dtensors import is_dtensor, local
from distcore_torch.optimizers import stand_ins
from distcore_torch.optimizers.copies import copy_with
from distcore_torch.optimizers.stand_ins import Divide, Division, StandIn, Tensors
from distcore_torch.optimizers.stepping import parameters_of, step

if TYPE_CHECKING:
    from distcore_torch.strategy.group import ProcessGroupStrategy

_STEPS = 6
#: Small weights and a rate of at least this keep the updates far above the weights' rounding.
_WEIGHT_SIZE = 1e-2
_LEAST_RATE = 1e-2
#: As a share of the update. An optimizer that computes in half precision, as Muon does, rounds partial sums there.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 0.15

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
    if trial.obstacle and strategy.is_main:
        message = f"{name} could not be tried on small tensors ({trial.obstacle}); check this job with distcore verify"
        warnings.warn(message, distcore.DistcoreWarning, stacklevel=2)
    verdicts = strategy.all_gather((fault, needs_every_parameter))
    faults = [fault for fault, _ in verdicts if fault]
    if faults:
        if any(needs for _, needs in verdicts):
            layout = "the backend torch with parallel.zero_stage 0, and no model_parallel or pipeline_stage"
        else:
            layout = "the backend torch with parallel.zero_stage 0 or 1, and no model_parallel"
        message = f"where a rank holds {_WHAT_A_RANK_HOLDS[division]}, {name} {faults[0]}"
        hint = f"train it on {layout}; or use an element-wise optimizer, such as AdamW"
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
            self._start, *self._gradients = _draw(chosen, device)
            self._is_sparse = is_sparse
            try:
                with _RoundingWatcher() as rounding:
                    self._expected = self._run(dict, _step_all)
                self._repeated = self._run(dict, _step_all)  # it differs where the optimizer adds noise
            except Exception as error:
                self.obstacle = self.obstacle or _summary(error)
            else:
                self.obstacle = None
                self._tolerance = _HALF_PRECISION_TOLERANCE if rounding.was_seen else _TOLERANCE
                return

    def fault_under(self, division: Division) -> str | None:
        """What goes wrong on this rank, as the end of a sentence about the optimizer."""
        if self.obstacle:
            return None
        divide = self._divider(division)
        try:
            results = self._run(divide, _step_each_group if division == "flat" else _step_all)
        except Exception as error:
            self.has_failed = True
            return f"fails ({_summary(error)})"
        start, expected, repeated = map(divide, (self._start, self._expected, self._repeated))
        for parameter, result in results.items():
            wanted = local(expected[parameter])
            update = _distance(wanted, start[parameter])
            noise = _distance(wanted, repeated[parameter])
            rounding = _STEPS * torch.finfo(wanted.dtype).eps * float(wanted.norm())
            if _distance(wanted, result) > self._tolerance * update + 4 * noise + rounding:
                return "makes another update than it does in one process, since its rule is not element-wise"
        return None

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

    def _run(self, divide: Divide, take_step: Callable[[Optimizer], None]) -> Tensors:
        """Return the weights after a few steps of a copy of the optimizer."""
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
        return {parameter: weight.detach() for parameter, weight in weights.items()}


def _step_all(optimizer: Optimizer) -> None:
    step(optimizer, has_dtensors=any(map(is_dtensor, parameters_of(optimizer))))


def _step_each_group(optimizer: Optimizer) -> None:
    """ZeRO shows the optimizer one group at a time, so a count or a sum that spans the groups goes wrong."""
    groups = list(optimizer.param_groups)
    for group in groups:
        if group["params"]:
            optimizer.param_groups[:] = [group]
            optimizer.step()
    optimizer.param_groups[:] = groups


def _draw(chosen: Sequence[StandIn], device: torch.device) -> list[Tensors]:
    """Return the initial weights, and then each step's gradients.

    The gradients differ in size between tensors, rows and steps, and keep their direction more in some tensors than in
    others. So any statistic of a part differs from that of the whole.
    """
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    drawn: list[Tensors] = [{} for _ in range(1 + _STEPS)]
    for number, stand_in in enumerate(chosen):
        shape = stand_in.shape
        rows = [size if dimension == 0 else 1 for dimension, size in enumerate(shape)]
        size = (0.5 * normal(*rows) + 0.5 * normal()).exp()
        direction = normal(*shape)
        values = [_WEIGHT_SIZE * normal(*shape)]
        for step_number in range(_STEPS):
            values.append((direction + normal(*shape) / (1 + number % 3)) * size * 1.5**step_number)
        for tensors, value in zip(drawn, values, strict=True):
            tensors[stand_in.parameter] = value.to(device)
    return drawn


class _RoundingWatcher(TorchFunctionMode):
    """Notices any result in half precision."""

    was_seen = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point() and result.itemsize < 4:
            self.was_seen = True
        return result


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((local(first) - local(second)).norm())


def _summary(error: Exception) -> str:
    first_line = textwrap.shorten(str(error).strip().partition("\n")[0], 120, placeholder=" ...")
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
