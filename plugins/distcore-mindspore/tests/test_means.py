"""A loss that is a mean gives the whole batch's gradient however the batch is split, or is refused."""

import pytest

import distcore

pytestmark = pytest.mark.framework

#: Three micro-batches, of which the last is short and the second has no label but 0.
LABELS = [1, 2, 1, 0, 0, 0, 0, 0, 2, 1]
CONFIG = {"batch": {"global_size": 12, "micro_size": 4}}


def losses():
    from mindspore import Tensor, mint, nn, ops

    def errors(outputs):
        return (outputs - 1).square().sum(-1)

    def kept(labels):
        return (labels < 2).astype("float32")

    def masked(outputs, labels):
        mask = (labels > 0).float()
        return (errors(outputs) * mask).sum() / mask.sum()

    def with_primitives(outputs, labels):
        mask = (labels > 0).float()
        return ops.RealDiv()(ops.ReduceSum()(errors(outputs) * mask), ops.maximum(ops.ReduceSum()(mask), 1.0))

    return {
        "class weights": nn.CrossEntropyLoss(Tensor([1.0, 9.0, 3.0])),
        "an ignored class": nn.CrossEntropyLoss(ignore_index=0),
        "padding": lambda out, y: ops.cross_entropy(out, y.masked_fill(y == 0, -100), label_smoothing=0.1),
        "a mask": masked,
        "a mask, scaled": lambda out, y: (0.5 * masked(out, y)).mean(),
        "primitives": with_primitives,
        "indexing": lambda out, y: errors(out)[y < 2].mean(),
        "masked_select": lambda out, y: ops.mean(ops.masked_select(errors(out), y < 2)),
        "a masked mean of means": lambda out, y: (errors(out) * kept(y)).mean() / kept(y).mean(),
        "a sum of fractions": lambda out, y: (errors(out) * kept(y) / kept(y).sum()).sum(),
        "half a squared error": lambda out, y: errors(out).sum() / (2 * len(y)),
        "a sum times a fraction": lambda out, y: 1 / len(y) * errors(out).sum(),
        "a sum of means": lambda out, y: out.square().mean(0).sum(),
        "a count that is a number": lambda out, y: (errors(out) * kept(y)).sum() / int(kept(y).sum()),
        "a sum": lambda out, y: 0.1 * errors(out).sum(),
        "a mean of sums over the samples": lambda out, y: 0.1 * out.square().sum(0).mean(),
        "as many classes as samples": lambda out, y: out.tile((1, 4)).reshape((-1, 4)).square().sum(1).mean(),
        "a masked sum": lambda out, y: (errors(out) * kept(y)).sum(),
        "a stack of heads": lambda out, y: ops.stack([masked(out, y) for out in (out, out.tanh(), -out)]).mean(),
        "the sum of a mean": lambda out, y: errors(out).mean().sum(),
        "a reciprocal": lambda out, y: (errors(out) * kept(y)).sum() * (1 / kept(y).sum()),
        "normalised weights": lambda out, y: (errors(out) * (kept(y) / kept(y).sum())).sum(),
        "mint": lambda out, y: mint.div(mint.sum(mint.mul(errors(out), kept(y))), mint.sum(kept(y))),
        "a fused mean": lambda out, y: mint.nn.functional.nll_loss(ops.log_softmax(out), y, Tensor([1.0, 9.0, 3.0])),
        "a fused sum": lambda out, y: nn.BCELoss(reduction="sum")(out.sigmoid(), ops.one_hot(y, 3, 1.0, 0.0)),
        "a mean of means": lambda out, y: out.square().mean(0).mean(),
        "a sum over the samples' number": lambda out, y: errors(out).sum() / len(y),
    }


def make_batch():
    import mindspore
    import numpy as np

    inputs = np.random.default_rng(0).normal(size=(len(LABELS), 4))
    return mindspore.Tensor(inputs, mindspore.float32), mindspore.Tensor(LABELS, mindspore.int32)


def make_model():
    from mindspore import nn

    return nn.Dense(4, 3, make_batch()[0][:3].copy(), "zeros")


def sgd(model):
    from mindspore import nn

    return nn.SGD(model.trainable_params(), 0.1)


@pytest.mark.parametrize("mode", ["pynative", "graph"])
def test_a_split_mean_has_the_whole_batchs_gradient(mode):
    import mindspore

    inputs, labels = make_batch()
    cases = losses() if mode == "pynative" else {"class weights": losses()["class weights"]}
    for name, loss in cases.items():

        def loss_fn(model, inputs, labels, loss=loss):
            return loss(model(inputs), labels)

        plain = make_model()
        expected, (gradient,) = mindspore.value_and_grad(loss_fn, None, [plain.weight])(plain, inputs, labels)
        with distcore.get_strategy("mindspore", {**CONFIG, "mindspore.mode": mode}) as strategy:
            engine = strategy.engine(make_model, sgd, loss_fn)
            assert engine.step(inputs, labels) == pytest.approx(float(expected), rel=1e-5), name
            after = float(loss_fn(engine.model, inputs, labels))
            assert engine.evaluate([(inputs, labels)]) == pytest.approx(after, rel=1e-5), name
        assert engine.model.weight.asnumpy() == pytest.approx((plain.weight - 0.1 * gradient).asnumpy(), abs=1e-6), name


def test_bce_with_logits_follows_the_size_of_each_micro_batch():
    """Plain MindSpore 2.10 keeps the first size, so the answer is worked out by hand."""
    import numpy as np
    from mindspore import nn, ops

    def loss_fn(model, inputs, labels):
        return nn.BCEWithLogitsLoss()(model(inputs), ops.one_hot(labels, 3, 1.0, 0.0))

    inputs = make_batch()[0].asnumpy()
    weight = make_model().weight.asnumpy().copy()
    errors = 1 / (1 + np.exp(-inputs @ weight.T)) - np.eye(3)[LABELS]
    with distcore.get_strategy("mindspore", CONFIG) as strategy:
        engine = strategy.engine(make_model, sgd, loss_fn)
        engine.step(*make_batch())
    assert engine.model.weight.asnumpy() == pytest.approx(weight - 0.1 * errors.T @ inputs / errors.size, abs=1e-6)


def test_terms_that_need_different_weights_are_refused():
    def loss_fn(model, inputs, labels):
        outputs = model(inputs)
        return losses()["class weights"](outputs, labels) + outputs.square().mean()

    with distcore.get_strategy("mindspore", CONFIG) as strategy:
        engine = strategy.engine(make_model, sgd, loss_fn)
        with pytest.raises(distcore.DistcoreError, match=r"return \(sum of the losses"):
            engine.step(*make_batch())


def test_graph_mode_sees_a_loss_cell_inside_the_model():
    from mindspore import nn, ops

    class Network(nn.Cell):
        """The compiler must still follow the operations that are watched."""

        def __init__(self):
            super().__init__()
            self.dense = make_model()

        def construct(self, inputs):
            outputs = self.dense(2 * inputs[:, :4] * 0.5)
            return outputs / (1 + ops.mean(outputs.abs(), -1, True) + outputs.abs().sum(-1, keepdims=True))

    model = nn.WithLossCell(Network(), losses()["class weights"])
    expected = float(model(*make_batch()))
    with distcore.get_strategy("mindspore", {**CONFIG, "mindspore.mode": "graph"}) as strategy:
        engine = strategy.engine(model, sgd, lambda model, *batch: model(*batch))
        assert engine.step(*make_batch()) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("is_count", [False, True])
def test_a_masked_sum_over_a_constant_is_told_from_one_over_equal_counts(is_count):
    def loss_fn(model, inputs, labels):
        mask = (labels != 1).astype("float32")
        count = int(mask.sum())
        return (model(inputs).square().sum(-1) * mask).sum() / (count if is_count else 50)

    inputs, labels = make_batch()
    batch = inputs[:8], labels[1:5].tile((2,))
    with distcore.get_strategy("mindspore", CONFIG) as strategy:
        engine = strategy.engine(make_model, sgd, loss_fn)
        engine._backend.losses.checks_divisors = True  # as on several ranks with no micro_size
        if is_count:
            engine.step(*batch)
        else:
            with pytest.raises(distcore.DistcoreError, match="divides a masked sum by 50"):
                engine.step(*batch)
    assert engine.steps == is_count
