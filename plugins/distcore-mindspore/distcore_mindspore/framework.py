"""What ``distcore verify`` needs to know of MindSpore. Importing this does not import MindSpore."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import distcore

if TYPE_CHECKING:
    import mindspore

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "_inner_dropout")


class MindSpore(distcore.Framework):
    module = "mindspore"
    slow_modules = ("mindspore.dataset",)

    def seed(self, seed: int) -> None:
        """The initialisers and older operators follow one seed, and ``mint`` another."""
        import mindspore

        mindspore.set_seed(seed)
        mindspore.manual_seed(seed)

    def to_numpy(self, tensor: mindspore.Tensor) -> Any:
        import mindspore

        return (tensor.float() if tensor.dtype == mindspore.bfloat16 else tensor).asnumpy()

    def parameter_names(self, model: mindspore.nn.Cell) -> Collection[str]:
        """MindSpore keeps batch normalisation's statistics as parameters, which need no gradient."""
        return [name for name, value in model.state_dict().items() if getattr(value, "requires_grad", False)]

    def perturb(self, model: mindspore.nn.Cell, size: float) -> None:
        import mindspore
        import numpy

        generator = numpy.random.default_rng(0)
        for parameter in model.trainable_params():
            values = self.to_numpy(parameter)
            values = values * (1 + size * generator.normal(size=values.shape))
            parameter.set_data(mindspore.Tensor(values, parameter.dtype))

    def disable_dropout(self) -> None:
        import mindspore
        from mindspore.nn.layer import basic
        from mindspore.ops.function import nn_func

        def unchanged(input: mindspore.Tensor, *arguments: object, **keywords: object) -> mindspore.Tensor:
            return input

        def construct(self: mindspore.nn.Cell, x: mindspore.Tensor) -> mindspore.Tensor:
            return x

        for module in (mindspore.ops, mindspore.mint.nn.functional, nn_func):
            vars(module).update({name: unchanged for name in _DROPOUTS if hasattr(module, name)})
        for name, cell in vars(basic).items():
            if name.startswith("Dropout"):
                cell.construct = construct
