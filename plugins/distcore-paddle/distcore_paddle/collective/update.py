"""One update of the weights, from the gradients that each rank has accumulated.

fleet's wrappers fix the set of trainable parameters when they are made, require every rank to use all of them, and
under sharding refuse parameter groups. So the gradients are summed here, once a step, with fleet's groups.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import paddle
from paddle import Tensor
from paddle.optimizer import Optimizer

import distcore
from distcore_paddle.collective import group
from distcore_paddle.collective.buckets import Bucket
from distcore_paddle.collective.data_parallel import DataParallelGroups
from distcore_paddle.collective.workarounds import optimizers, tensors


class Updater:
    """Sums, clips and applies gradients.

    An optimizer makes state only for parameters that have a gradient, so freeing the others' gradients shards it.
    """

    def __init__(
        self,
        all_optimizers: Sequence[Optimizer],
        groups: DataParallelGroups,
        *,
        max_norm: float | None = None,
        shards: Mapping[int, Sequence[Tensor]] | None = None,
        counted_elsewhere: Iterable[Tensor] = (),
        is_pipeline: bool = False,
    ) -> None:
        """``shards`` is fleet's assignment of parameters to sharding ranks, if it has made one."""
        self._optimizers = all_optimizers
        #: Whether each rank has only some of the summed gradients.
        self._is_split = is_pipeline or groups.shard_size > 1
        self._groups = groups
        self._max_norm = max_norm
        self._fleet_parameters = [param for share in shards.values() for param in share] if shards else None
        self._counted_elsewhere = {id(parameter) for parameter in counted_elsewhere}
        self._owners = {id(param): rank for rank, share in (shards or {}).items() for param in share}
        self._loads = [0] * groups.shard_size
        #: The parameters that have ever had a gradient. As after Paddle's ``clear_grad()``, theirs is zero in a step
        #: that does not use them, so momentum and weight decay go on.
        self._used: set[int] = set()
        #: The parameters whose gradient is sparse. An empty sparse gradient has no rows, so they get no zeros.
        self._sparse: set[int] = set()

    def parameters(self) -> list[Tensor]:
        if self._fleet_parameters:
            return self._fleet_parameters
        return [parameter for optimizer in self._optimizers for parameter in optimizers.parameters_of(optimizer)]

    def has_new_gradients(self) -> bool:
        """Whether a parameter has its first gradient, of which the other data ranks must then be told."""
        return any(id(param) not in self._used and param.grad is not None for param in self._trainable())

    def _trainable(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters() if not parameter.stop_gradient]

    def has_been_used(self, parameter: Tensor) -> bool:
        return id(parameter) in self._used

    def owns(self, parameter: Tensor) -> bool:
        return self._owners.get(id(parameter)) == self._groups.shard_rank

    def restart(self, used: Sequence[Tensor]) -> None:
        """Forget the steps so far, and record that these parameters have had a gradient."""
        self._assign_owners(used)
        self._used = {id(parameter) for parameter in used}

    def _assign_owners(self, parameters: Iterable[Tensor]) -> None:
        """Assign each parameter, largest first, to the least loaded rank. Every rank makes the same choices."""
        new = [parameter for parameter in parameters if id(parameter) not in self._owners]
        for parameter in sorted(new, key=lambda param: -math.prod(param.shape)):
            owner = self._owners[id(parameter)] = self._loads.index(min(self._loads))
            self._loads[owner] += math.prod(parameter.shape)

    def clear_gradients(self) -> None:
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.clear_gradient(False)

    def apply(self, scale: float, has_news: bool, before_step: Callable[[Sequence[Tensor]], None] | None) -> float:
        """Step on the data ranks' mean gradient times ``scale``, unless its norm is not finite. Return the norm.

        ``has_news`` says whether any rank ``has_new_gradients``. ``before_step`` gets the parameters that this rank
        updates, once their gradients are clipped.
        """
        with paddle.no_grad():
            owned = self._prepare_gradients(has_news)
            buckets = self._groups.sum_gradients(owned, kept_apart=self._counted_elsewhere)
            scale /= self._groups.size
            norm = self._norm(buckets) * scale
            if math.isfinite(norm):
                factor = self._max_norm / norm if self._max_norm is not None and norm > self._max_norm else 1.0
                for bucket in buckets:
                    total = scale * factor if bucket.is_clipped else scale
                    if total != 1.0:
                        bucket.scale(total)
                if before_step:
                    before_step([parameter for parameter, owner in owned if owner == self._groups.shard_rank])
                for optimizer in self._optimizers:
                    optimizers.step(optimizer)
                self._groups.share_updates(owned)
            self._used.update(id(parameter) for parameter, _ in owned)
        self.clear_gradients()
        return norm

    def _prepare_gradients(self, has_news: bool) -> list[tuple[Tensor, int]]:
        """Return each parameter that this step updates, with its owner. A rank that did not use one adds zeros."""
        trainable = self._trainable()
        is_updated = [self.has_been_used(parameter) for parameter in trainable]
        if has_news:
            is_updated = self._groups.on_any_rank(
                [self.has_been_used(parameter) or parameter.grad is not None for parameter in trainable]
            )
        updated = list(itertools.compress(trainable, is_updated))
        self._assign_owners(updated)
        for parameter in updated:
            if parameter.grad is None:
                if id(parameter) not in self._sparse:
                    parameter.grad = paddle.zeros_like(parameter)
            elif parameter.grad.is_selected_rows():
                if self._groups.size > 1:
                    raise distcore.DistcoreError(
                        f"{parameter.name} has a sparse gradient, which Paddle cannot average; pass sparse=False"
                    )
                self._sparse.add(id(parameter))
        return [(parameter, self._owners[id(parameter)]) for parameter in updated if parameter.grad is not None]

    def _norm(self, buckets: Sequence[Bucket]) -> float:
        """The norm over all shards and stages. A parameter with ``need_clip=False`` counts only if it is not finite."""
        counted = [bucket for bucket in buckets if id(bucket.first) not in self._counted_elsewhere]
        if self._is_split and not self._groups.is_first_replica:
            counted = []
        squares = tensors.squared_norms([bucket.gradient for bucket in counted])
        total = 0.0
        for bucket, square in zip(counted, squares, strict=True):
            if bucket.is_clipped or not math.isfinite(square):
                total += square
        if self._is_split:
            (total,) = group.sum_over_ranks([total])
        return math.sqrt(total)
