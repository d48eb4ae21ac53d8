"""What ``distcore verify`` needs to know of Paddle. Importing this does not import Paddle."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import distcore
from distcore import FileFunction

if TYPE_CHECKING:
    import paddle

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


class Paddle(distcore.Framework):
    module = "paddle"
    slow_modules = ("paddle.distributed.fleet",)
    # paddle.save itself writes in Python.
    file_functions = (
        FileFunction("paddle", "base.core.save_dense_tensor", "file_name", "write", position=1),
        FileFunction("paddle", "base.core.load_dense_tensor", "file_name", "read", position=1),
    )

    def on_update(self, callback: Callable[[], None]) -> None:
        """Each optimizer has a ``step`` of its own, but they share the method that a loop calls after it."""
        from paddle.optimizer import Optimizer

        clear = Optimizer.clear_grad

        def tell_and_clear(*arguments: Any, **keywords: Any) -> None:
            callback()
            clear(*arguments, **keywords)

        Optimizer.clear_grad = tell_and_clear

    def seed(self, seed: int) -> None:
        import paddle

        paddle.seed(seed)

    def to_numpy(self, tensor: paddle.Tensor) -> Any:
        import paddle

        tensor = tensor.detach()
        return (tensor.astype("float32") if tensor.dtype == paddle.bfloat16 else tensor).numpy()

    def parameter_names(self, model: paddle.nn.Layer) -> Collection[str]:
        """Paddle keeps batch normalisation's statistics as parameters, which stop the gradient."""
        return [name for name, value in model.state_dict().items() if not value.stop_gradient]

    def perturb(self, model: paddle.nn.Layer, size: float) -> None:
        import numpy

        generator = numpy.random.default_rng(0)
        for parameter in model.parameters():
            values = parameter.numpy()
            if values.dtype.kind == "f":
                parameter.set_value((values * (1 + size * generator.normal(size=values.shape))).astype(values.dtype))

    def disable_dropout(self) -> None:
        import paddle

        def unchanged(x: paddle.Tensor, *arguments: object, **keywords: object) -> paddle.Tensor:
            return x

        vars(paddle.nn.functional).update(dict.fromkeys(_DROPOUTS, unchanged))
