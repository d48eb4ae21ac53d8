"""The cell that prepare() returns, in this process. test_training.py has it on two ranks."""

import math

import pytest

import distcore

pytestmark = pytest.mark.framework


@pytest.mark.parametrize("mode", ["graph", "pynative"])
def test_a_gradient_that_is_not_finite_is_skipped_until_it_keeps_happening(mode):
    from mindspore import nn, ops

    config = {"mindspore.mode": mode, "gradient_clipping": 0.5, "batch.accumulation": 2}
    with distcore.get_strategy("mindspore", config) as strategy:
        network = nn.Dense(4, 1, "ones", has_bias=False)
        optimizer = nn.Momentum(network.trainable_params(), 1.0, 0.5)
        step, _ = strategy.prepare(nn.WithLossCell(network, nn.MSELoss()), optimizer)
        inputs = ops.ones((4, 4))
        targets = ops.zeros((4, 1))
        step(inputs, targets)
        with pytest.warns(distcore.DistcoreWarning, match="step 2 was skipped"):
            step(inputs * math.nan, targets)
        step(inputs, targets)
        # Each clipped gradient is 0.25 in every element, and the momentum has not decayed in the skipped step.
        assert network.weight.tolist() == [pytest.approx([1 - 0.25 - 0.375] * 4)]
        with pytest.warns(distcore.DistcoreWarning), pytest.raises(distcore.DistcoreError, match="10 of the last 11"):
            [step(inputs * math.nan, targets) for _ in range(9)]
        assert step.optimizer is optimizer


@pytest.mark.parametrize(("mode", "is_jitted"), [("graph", False), ("pynative", False), ("pynative", True)])
def test_without_clipping_one_element_that_is_not_finite_is_enough_to_skip_a_step(mode, is_jitted):
    import mindspore
    from mindspore import Parameter, Tensor, nn, ops

    class Linear(nn.Cell):
        """Its gradients are its inputs."""

        def __init__(self):
            super().__init__()
            self.matrix = Parameter(ops.zeros((1, 2)), "matrix")
            self.number = Parameter(Tensor(0.0), "number")

        def construct(self, row):
            return (self.matrix * row[:, :2]).sum() + self.number * row[0, 2]

    with distcore.get_strategy("mindspore", {"mindspore.mode": mode}) as strategy:
        network = Linear()
        step, _ = strategy.prepare(network, nn.SGD(network.trainable_params(), 1.0))
        if is_jitted:
            step.construct = mindspore.jit(step)
        for row in ([1, math.nan, 1], [1, -math.inf, 1], [math.inf, -math.inf, 1], [1, 1, math.inf]):
            with pytest.warns(distcore.DistcoreWarning, match="was skipped"):
                step(Tensor([row], mindspore.float32))
        step(Tensor([[1, -4, 2]], mindspore.float32))
        assert (network.matrix.tolist(), network.number.item()) == ([[-1, 4]], -2)


def test_half_precision_weights_are_refused_in_fp32():
    import mindspore
    from mindspore import nn

    with distcore.get_strategy("mindspore", {}) as strategy:
        network = nn.Dense(4, 1, dtype=mindspore.float16)
        with pytest.raises(distcore.DistcoreError, match="weight is in Float16"):
            strategy.prepare(nn.WithLossCell(network, nn.MSELoss()), nn.SGD(network.trainable_params()))
