"""A loss that is a mean gives the whole batch's gradient however the batch is split, or is refused."""

import pytest

import distcore

pytestmark = pytest.mark.framework

#: Three micro-batches, of which the last is short and the second has no label but 0.
LABELS = [1, 2, 1, 0, 0, 0, 0, 0, 2, 1]
CONFIG = {"batch": {"global_size": 12, "micro_size": 4}}


def losses():
    import paddle
    from paddle.nn import functional

    weights = paddle.to_tensor([1.0, 9.0, 3.0])

    def errors(outputs):
        return (outputs - 1).square().sum(-1)

    def mask(labels):
        return (labels > 0).astype("float32")

    def kept(labels):
        return (labels < 2).astype("float32")

    def masked(outputs, labels):
        return (errors(outputs) * mask(labels)).sum() / mask(labels).sum()

    def beside_a_metric(outputs, labels):
        _ = (outputs.argmax(-1) == labels).astype("float32").sum() / (labels + 1).astype("float32").sum()
        return errors(outputs).mean()

    return {
        "class weights": paddle.nn.CrossEntropyLoss(weights),
        "an ignored class": paddle.nn.CrossEntropyLoss(ignore_index=0),
        "padding, which Paddle counts": lambda out, y: functional.cross_entropy(
            out, y - 100 * (y == 0).astype(y.dtype)
        ),
        "nll_loss": lambda out, y: functional.nll_loss(functional.log_softmax(out), y, weights),
        "a mask": masked,
        "a mask, scaled": lambda out, y: (0.5 * masked(out, y)).mean(),
        "a clipped count": lambda out, y: paddle.divide(
            paddle.sum(errors(out) * mask(y)), paddle.clip(paddle.sum(mask(y)), min=1)
        ),
        "indexing": lambda out, y: functional.mse_loss(out[y > 0], paddle.ones([1])),
        "masked_select": lambda out, y: paddle.masked_select(errors(out), y > 0).mean(),
        "two heads": lambda out, y: masked(out, y) + 0.1 * masked(out.tanh(), y),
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
        "a stack of heads": lambda out, y: paddle.stack([masked(out, y) for out in (out, out.tanh(), -out)]).mean(),
        "the sum of a mean": lambda out, y: errors(out).mean().sum(),
        "a count of the shape [1]": lambda out, y: (errors(out) * kept(y)).sum() / kept(y).sum(0, keepdim=True),
        "a reciprocal": lambda out, y: (errors(out) * kept(y)).sum() * (1 / kept(y).sum()),
        "normalised weights": lambda out, y: (errors(out) * (kept(y) / kept(y).sum())).sum(),
        "a mean of means": lambda out, y: out.square().mean(0).mean(),
        "a sum over the samples' number": lambda out, y: errors(out).sum() / len(y),
        "beside a metric": beside_a_metric,
    }


def make_batch():
    import paddle

    paddle.seed(0)
    return paddle.randn([len(LABELS), 4]), paddle.to_tensor(LABELS)


def make_model():
    import paddle

    paddle.seed(1)
    return paddle.nn.Linear(4, 3)


def sgd(model):
    import paddle

    return paddle.optimizer.SGD(0.1, model.parameters())


def assert_trains_as_a_whole(name, loss_fn, step):
    inputs, labels = make_batch()
    plain = make_model()
    expected = loss_fn(plain, inputs, labels)
    expected.backward()
    sgd(plain).step()
    with distcore.get_strategy("paddle", CONFIG) as strategy:
        engine = strategy.engine(make_model, sgd, loss_fn)
        assert step(engine, inputs, labels) == pytest.approx(expected.item(), rel=1e-5), name
        after = loss_fn(plain, inputs, labels).item()
        assert engine.evaluate([(inputs, labels)]) == pytest.approx(after, rel=1e-5), name
    assert engine.model.weight.numpy() == pytest.approx(plain.weight.numpy(), abs=1e-6), name


def test_a_split_mean_has_the_whole_batchs_gradient():
    for name, loss in losses().items():
        assert_trains_as_a_whole(name, lambda model, x, y, loss=loss: loss(model(x), y), distcore.Engine.step)


def test_a_mean_is_weighed_in_a_loop_that_calls_backward():
    def loss_fn(model, inputs, labels):
        return losses()["class weights"](model(inputs), labels)

    def step(engine, inputs, labels):
        for part in (slice(4), slice(4, None)):
            engine.backward(loss_fn(engine.model, inputs[part], labels[part]))
        return engine.update()

    assert_trains_as_a_whole("backward", loss_fn, step)


def test_a_penalty_beside_a_mean_counts_once():
    def loss_fn(model, inputs, labels):
        return losses()["class weights"](model(inputs), labels) + 0.01 * model.weight.square().sum()

    assert_trains_as_a_whole("penalty", loss_fn, distcore.Engine.step)


@pytest.mark.parametrize("full_graph", [False, True])
def test_a_model_can_still_be_made_static(full_graph):
    import paddle

    class Network(paddle.nn.Linear):
        def forward(self, inputs):
            outputs = super().forward(2 * inputs[:, :4] * 0.5)
            return outputs / (1 + outputs.square().mean(-1, keepdim=True) + paddle.sum(outputs.abs(), -1, keepdim=True))

    def loss_fn(model, inputs, labels):
        return losses()["class weights"](model(inputs), labels)

    model = Network(4, 3)
    expected = float(loss_fn(model, *make_batch()))
    with distcore.get_strategy("paddle", CONFIG) as strategy:
        engine = strategy.engine(paddle.jit.to_static(model, full_graph=full_graph, backend=None), sgd, loss_fn)
        assert engine.step(*make_batch()) == pytest.approx(expected, rel=1e-5)


def test_terms_that_need_different_weights_are_refused():
    def loss_fn(model, inputs, labels):
        outputs = model(inputs)
        return losses()["class weights"](outputs, labels) + outputs.square().mean()

    with distcore.get_strategy("paddle", CONFIG) as strategy:
        engine = strategy.engine(make_model, sgd, loss_fn)
        with pytest.raises(distcore.DistcoreError, match=r"return \(sum of the losses"):
            engine.step(*make_batch())


def test_a_mean_and_a_metric_are_not_taken_for_a_sum_and_its_weight():
    with distcore.get_strategy("paddle", CONFIG) as strategy:
        engine = strategy.engine(make_model, sgd, lambda model, x, y: (model(x).square().mean(), y.sum() + 2))
        with pytest.raises(distcore.DistcoreError, match="its first value is a mean"):
            engine.step(*make_batch())


@pytest.mark.parametrize("is_count", [False, True])
def test_a_masked_sum_over_a_constant_is_told_from_one_over_equal_counts(is_count):
    def loss_fn(model, inputs, labels):
        mask = (labels != 1).astype("float32")
        count = int(mask.sum())
        return (model(inputs).square().sum(-1) * mask).sum() / (count if is_count else 50)

    inputs, labels = make_batch()
    batch = inputs[:8], labels[1:5].tile((2,))
    with distcore.get_strategy("paddle", CONFIG) as strategy:
        engine = strategy.engine(make_model, sgd, loss_fn)
        engine._backend.losses.checks_divisors = True  # as on several ranks with no micro_size
        if is_count:
            engine.step(*batch)
        else:
            with pytest.raises(distcore.DistcoreError, match="divides a masked sum by 50"):
                engine.step(*batch)
    assert engine.steps == is_count
