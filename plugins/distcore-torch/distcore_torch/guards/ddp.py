"""DistributedDataParallel, for a model that may leave any parameter unused on any rank."""

# Annotations are not postponed here, since DDP compares those of a hook with its own types.
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
import torch.distributed as dist
from torch import nn

from distcore_torch.guards.usage import GradientLog, thawed
from distcore_torch.strategy.exchange import Exchange
from distcore_torch.strategy.group import ProcessGroupStrategy

#: DDP's first bucket holds this much. For so little, the time of gloo's ring is that of its many hops.
_SMALL_GRADIENT_BYTES = 1 << 20


class _CallsLossFunction(nn.Module):
    """What DDP wraps, so that the loss function gets the model itself, with all of its methods."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], torch.Tensor]) -> torch.Tensor:
        return call()


class _ReachWithoutGradient(torch.autograd.Function):
    """Its backward pass runs the parameters' hooks, which tell DDP that they are ready, and adds nothing to them."""

    @staticmethod
    def forward(context: object, *parameters: torch.Tensor) -> torch.Tensor:
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(context: torch.autograd.function.FunctionCtx, *_: torch.Tensor) -> tuple[None, ...]:
        return tuple(None for _ in context.needs_input_grad)  # type: ignore[attr-defined]


class UnusedParameters:
    """Lets a DDP wrapper's reduction finish although a backward pass has left some parameters out.

    Unlike DDP's ``find_unused_parameters``, which searches every graph, this costs only when one is unused.

    Args:
        model: The model, which has just been wrapped or is about to be.
        log: Where its backward passes are to be recorded.
        ignored: The names of the parameters that DDP was told to leave alone.
    """

    def __init__(self, model: nn.Module, log: GradientLog, ignored: Collection[str] = ()) -> None:
        self.parameters = list(model.parameters())
        self._log = log
        #: The parameters that DDP averages: those that were trainable when it was made.
        self.averaged = {
            index
            for index, (name, parameter) in enumerate(model.named_parameters())
            if parameter.requires_grad and name not in ignored
        }
        self._sparse = {module.weight for module in model.modules() if getattr(module, "sparse", None) is True}
        for index, parameter in enumerate(self.parameters):
            log.watch(index, parameter)

    def average_few_gradients_by(
        self, strategy: ProcessGroupStrategy, wrapper: nn.parallel.DistributedDataParallel
    ) -> None:
        """Use the strategy's exchange in place of gloo's ring, if the gradients are one small bucket on the host."""
        if self._has_few_gradients():
            with suppress(RuntimeError):  # the script has registered a hook of its own
                wrapper.register_comm_hook(strategy, _average)  # which is pickled with the wrapper

    def _has_few_gradients(self) -> bool:
        parameters = [self.parameters[index] for index in self.averaged]
        is_one_bucket = len({parameter.dtype for parameter in parameters}) == 1 and not self._sparse
        return is_one_bucket and sum(parameter.nbytes for parameter in parameters) < _SMALL_GRADIENT_BYTES

    def finish_averaging(self, reached: set[int]) -> None:
        """Mark the parameters that the last backward pass has not reached as ready, since DDP waits for all of them."""
        unused = [self.parameters[index] for index in sorted(self.averaged - reached)]
        if not unused:
            return
        for parameter in self._sparse.intersection(unused):
            if parameter.grad is None:  # DDP fills in a missing gradient only if it is dense
                parameter.grad = torch.zeros_like(parameter).to_sparse(1)
        with thawed(unused), torch.enable_grad():
            _ReachWithoutGradient.apply(*unused).backward()
        self._log.discard_pass()


class Replicated(UnusedParameters):
    """A DDP wrapper of our own, which runs any function of the model."""

    def __init__(self, model: nn.Module, log: GradientLog) -> None:
        self.forward = nn.parallel.DistributedDataParallel(
            _CallsLossFunction(model), init_sync=False, gradient_as_bucket_view=True
        )
        super().__init__(model, log)
        #: The buckets of this step that are still to be averaged. The parameters' gradients are views of them.
        self.left: list[torch.Tensor] = []

    def leave_few_gradients(self) -> None:
        """Leave the gradients to ``sum_with_gradients``, if they are one small bucket. They must be on the host."""
        if self._has_few_gradients():
            self.forward.register_comm_hook(self.left, _leave)

    def averaging(self, is_last: bool) -> AbstractContextManager[object]:
        """The context for a micro-batch. Only a step's last one communicates."""
        return nullcontext() if is_last else self.forward.no_sync()

    def sum_with_gradients(self, exchange: Exchange, values: Sequence[float]) -> Sequence[float]:
        """Add up ``values`` over the ranks, and in the same exchange, average the buckets that were left."""
        for bucket in self.left:
            bucket.div_(dist.get_world_size())
        return exchange.reduce(values, "sum", alongside=self.left)


def _average(strategy: ProcessGroupStrategy, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    strategy.exchange().reduce_in_place(bucket.buffer().div_(dist.get_world_size()), "sum")
    return _finished(bucket)


def _leave(left: list[torch.Tensor], bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    left.append(bucket.buffer())
    return _finished(bucket)


def _finished(bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future
