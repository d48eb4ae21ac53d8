"""Dense gradients for the optimizers whose CPU kernels cannot take an embedding's sparse one. Paddle 3.0 to 3.3.

Adam's kernel reads past the end of the gradient when a batch lacks the table's last row, and now and then trains on
what it finds there, silently, until the weights are NaN. The others take the gradient for a dense one, and most crash.
All of them visit every row at each step anyway. Adam's ``lazy_mode`` does not, and works.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Collection
from typing import Any

import paddle
from paddle.optimizer import Optimizer

from distcore_paddle.workarounds import replace

_DENSE_ONLY = ("Adam", "AdamW", "Adamax", "Adadelta", "ASGD", "NAdam", "RAdam", "Rprop")


def densify_gradients(optimizer: Optimizer, remote: Collection[str] = ()) -> None:
    """``remote`` names the embeddings that servers optimize instead."""

    def update(self: Optimizer, block: object, given: Any) -> Any:
        group = given if isinstance(given, dict) else {"params": given}  # a group's settings come with the pair
        parameter, gradient = group["params"]
        is_sparse = gradient.type == paddle.base.core.VarDesc.VarType.SELECTED_ROWS
        if (
            is_sparse
            and parameter.name not in remote
            and not group.get("lazy_mode", getattr(self, "_lazy_mode", False))
        ):
            pair = parameter, _dense(gradient, parameter)
            given = {**group, "params": pair} if group is given else pair
        return type(self)._append_optimize_op(self, block, given)

    if isinstance(optimizer, tuple(getattr(paddle.optimizer, name) for name in _DENSE_ONLY)):
        replace(optimizer, "_append_optimize_op", types.MethodType(update, optimizer))


def _dense(gradient: Any, parameter: Any) -> Any:
    """The gradient as a dense one.

    The arguments are Tensors in a dynamic graph, and Variables in a program.
    """
    # In a program these count as backward operators, since fleet expects a "Param" of each optimizing one.
    with contextlib.nullcontext() if paddle.in_dynamic_mode() else gradient.block.program._backward_role_guard():
        return paddle.add_n([paddle.zeros(parameter.shape, gradient.dtype), gradient])
