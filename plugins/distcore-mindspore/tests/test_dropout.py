"""The masks that the Engine gives MindSpore's dropouts. test_training.py has them on several ranks."""

import pytest

import distcore

pytestmark = pytest.mark.framework

SHAPE = (2, 200, 4, 5)


def draw(mode, seed=0):
    """What each kind of dropout makes of ones, in each of a step's two micro-batches."""
    import mindspore
    from mindspore import nn, ops

    class Dropouts(nn.Cell):
        def __init__(self):
            super().__init__()
            self.weight = mindspore.Parameter(ops.ones(1))
            self.elements = nn.Dropout(p=0.25)
            self.channels = nn.Dropout2d(0.25)

        def construct(self, inputs):
            inputs = inputs * self.weight
            return self.elements(inputs), self.elements(inputs), ops.dropout(inputs, 0.25), self.channels(inputs)

    def loss_fn(model, inputs):
        outputs = model(inputs)
        drawn.append(dict(zip(("cell", "again", "function", "channels"), (o.asnumpy() for o in outputs), strict=True)))
        return outputs[0].mean()

    drawn = []
    mindspore.set_seed(seed)
    with distcore.get_strategy(
        "mindspore", {"batch.micro_size": 2, "batch.global_size": 4, "mindspore.mode": mode}
    ) as s:
        engine = s.engine(Dropouts, lambda model: nn.SGD(model.trainable_params(), 0.1), loss_fn)
        loss = engine.step(ops.ones((4, *SHAPE[1:])))
    assert engine.grad_norm == pytest.approx(loss, rel=1e-4), "the backward pass has another mask"
    return drawn


@pytest.mark.parametrize("mode", ["pynative", "graph"])
def test_masks_are_independent_and_follow_the_scripts_seed(mode):
    import numpy as np

    first, second = draw(mode)
    for name, values in first.items():
        assert np.unique(values) == pytest.approx([0, 4 / 3]), name
        assert values.mean() == pytest.approx(1, abs=0.1), name
    assert (first["channels"].min((2, 3)) == first["channels"].max((2, 3))).all()
    others = [first["again"], first["function"], second["cell"], np.roll(first["cell"], 1)]
    for other in others:
        assert abs(np.corrcoef(first["cell"].ravel(), other.ravel())[0, 1]) < 0.05
    repeated, _ = draw(mode)
    assert all((repeated[name] == first[name]).all() for name in first)
    reseeded, _ = draw(mode, seed=1)
    assert (reseeded["cell"] != first["cell"]).any()


@pytest.mark.parametrize("mode", ["pynative", "graph"])
def test_a_recomputed_layer_draws_the_same_mask_again(mode):
    import mindspore
    from mindspore import nn, ops

    def loss_fn(model, inputs):
        outputs = model(inputs)
        seen.append(outputs.asnumpy())
        return outputs.mean()

    seen = []
    block = nn.SequentialCell(nn.Dense(1, 64, "ones", has_bias=False), nn.Dropout(p=0.5), nn.ReLU())
    with distcore.get_strategy("mindspore", {"mindspore.mode": mode}) as strategy:
        block.recompute()
        mindspore.set_seed(0)
        engine = strategy.engine(nn.SequentialCell([block]), lambda model: nn.SGD(model.trainable_params()), loss_fn)
        engine.step(ops.ones((1, 1)))
    has_moved = block[0].weight.asnumpy().ravel() != 1
    assert has_moved.tolist() == (seen[0].ravel() != 0).tolist()
