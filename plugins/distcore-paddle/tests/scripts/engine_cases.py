"""What scripts do with an Engine. argv has a folder, the layouts as JSON, and FIRST:COUNT for drawn.py's seeds."""

import dataclasses
import itertools
import json
import sys
import threading
import warnings
from pathlib import Path
from unittest import mock

import drawn
import numpy as np
import paddle
import pytest
from engine_script import BATCHES, Branches, Script, grouped, mean_loss, momentum, network, pair, sgd, share_of
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc
from paddle.nn import functional

import distcore
from distcore.testing import weight_difference
from distcore_paddle.collective.prepared import FleetSteppedBackend, PreparedSteps

FOLDER = Path(sys.argv[1])
LAYOUTS = json.loads(sys.argv[2])
FOLDER_NUMBERS = itertools.count()


def frozen_at_first():
    model = network()
    for parameter in model.first.parameters():
        parameter.stop_gradient = True
    return model


def thaw(step, model, optimizer):
    for parameter in model.first.parameters():
        parameter.stop_gradient = step < 2
    model.last.bias.stop_gradient = step >= 4


class Lookup(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 2, sparse=True)

    def forward(self, inputs):
        return self.table((inputs[:, 0].abs() * 4).astype("int64") % 9)


def a_sparse_embedding(strategy):
    if strategy.plan.parallel.pipeline_stage == 1:
        Script(Lookup)(strategy)


class Recurrent(nn.Layer):
    """Paddle's recurrent layers declare a buffer for their dropout's state, and leave it without values."""

    def __init__(self, kind):
        super().__init__()
        self.cells = kind(2, 2, num_layers=2)

    def forward(self, inputs):
        outputs, _ = self.cells(inputs.reshape([-1, 2, 2]))
        return outputs.sum(axis=1)


def recurrent_layers(strategy):
    for kind in (nn.LSTM, nn.GRU, nn.SimpleRNN):
        script = Script(lambda kind=kind: nn.Sequential(nn.Linear(4, 4), Recurrent(kind)), momentum)
        folder = FOLDER / f"recurrent-{next(FOLDER_NUMBERS)}"
        engine, model = script.start(strategy)
        script.train(engine, model, until=3)
        engine.evaluate([pair(share_of(strategy, BATCHES[0]))])
        engine.save(folder)
        engine, model = script.start(strategy, seed=9)
        engine.load(folder)
        script.train(engine, model)
        script.compare(engine)
        engine.export(folder / "model.pdparams")
        if strategy.is_main:
            assert weight_difference(paddle.load(str(folder / "model.pdparams")), *script.plain()) < 1e-6


class Scaled(nn.Layer):
    """Its first pass fills one saved buffer, and nothing fills the other."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)
        self.register_buffer("factor", self.create_tensor(dtype="float32"), persistable=True)
        self.register_buffer("spare", self.create_tensor(dtype="float32"), persistable=True)

    def forward(self, inputs):
        if not self.factor._is_initialized():
            paddle.assign(paddle.full([2], 0.5), self.factor)
        return self.linear(inputs) * self.factor


def buffers_without_values(strategy):
    script = Script(lambda: nn.Sequential(nn.Linear(4, 4), Scaled()))
    folder = FOLDER / f"buffers-{next(FOLDER_NUMBERS)}"
    engine, model = script.start(strategy)
    engine.save(folder)
    script.train(engine, model, until=1)
    engine.load(folder)
    script.train(engine, model, until=1)
    engine.save(folder)
    engine, model = script.start(strategy)
    engine.load(folder)
    engine.export(folder / "model.pdparams")
    if strategy.is_main:
        exported = paddle.load(str(folder / "model.pdparams"))
        assert exported["1.factor"].tolist() == [0.5, 0.5]
        assert "1.spare" not in exported


class Wide(nn.Layer):
    """Its matrix is large enough to be summed in place, and is used transposed; the other parameters share a bucket."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 512)
        self.last = nn.Linear(600, 2)
        self.matrix = self.create_parameter([600, 512])

    def forward(self, inputs):
        return self.last((self.first(inputs).tanh() @ self.matrix.T).tanh())


def a_large_gradient(strategy):
    if strategy.plan.parallel.pipeline_stage == 1:
        Script(Wide)(strategy)


def the_optimizers_own_clipping(strategy):
    Script(make_optimizer=lambda model: sgd(model, grad_clip=nn.ClipGradByGlobalNorm(0.2)))(strategy)


def tied_stages(strategy):
    def project(layer, hidden):
        return paddle.matmul(hidden, layer.weight, transpose_y=True)[:, :2]

    def build(topology):
        options = {"in_features": 4, "out_features": 8, "bias_attr": False}
        tied = [SharedLayerDesc("tied", nn.Linear, function, **options) for function in (None, project)]
        model = PipelineLayer([tied[0], nn.Tanh(), nn.Tanh(), tied[1]], topology=topology)
        model.shared_layers["tied"].weight.set_value(BATCHES[0][:8, :4].T.copy() / 2)
        return model

    if strategy.plan.parallel.pipeline_stage > 1:
        engine = strategy.engine(build(fleet.get_hybrid_communicate_group().topology()), sgd, mean_loss)
        weight = paddle.to_tensor(BATCHES[0][:8, :4].T.copy() / 2, stop_gradient=False)
        inputs, targets = pair(BATCHES[0])
        functional.mse_loss(((inputs @ weight).tanh().tanh() @ weight.T)[:, :2], targets).backward()
        engine.step(*pair(share_of(strategy, BATCHES[0])))
        assert engine.grad_norm == pytest.approx(float(weight.grad.square().sum().sqrt()), rel=1e-5)
        assert weight_difference({"": engine.model.parameters()[0]}, {"": weight - 0.05 * weight.grad}) < 1e-6
        layer = nn.Linear(4, 4)
        with pytest.raises(distcore.ConfigError, match="SharedLayerDesc"):
            strategy.engine(nn.Sequential(layer, layer), sgd, mean_loss)


def short_ranks_run_no_filler(strategy):
    seen = []

    def counting_loss(model, inputs, targets):
        loss = mean_loss(model, inputs, targets)
        seen.append(len(inputs))
        return loss

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4), nn.Tanh(), nn.Linear(4, 2))
    engine = strategy.engine(model, sgd, counting_loss)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.step(*pair(share_of(strategy, BATCHES[0])))
    assert any("each micro-batch" in str(warning.message) for warning in caught) == strategy.is_main
    seen.clear()
    batches = [pair(BATCHES[1][:9]), pair(BATCHES[1][9:])] if strategy.data_rank == 0 else []
    rotated = [pair(BATCHES[1])] if strategy.data_rank == strategy.plan.parallel.data_parallel - 1 else []
    loss = engine.evaluate(batches)
    assert strategy.all_reduce(sum(seen)) == 13
    assert engine.evaluate(rotated) == pytest.approx(loss, rel=1e-5)
    assert all(layer.training for layer in engine.model.sublayers())
    file = engine.export(FOLDER / "exported")
    model.set_state_dict(paddle.load(str(file)))
    model.eval()
    assert float(mean_loss(model, *pair(BATCHES[1]))) == pytest.approx(loss, rel=1e-5)


def the_optimizers_state_is_split(strategy):
    script = Script(make_optimizer=momentum)
    engine, model = script.start(strategy)
    script.train(engine, model, until=1)
    counts = strategy.all_gather(len(engine.optimizer.state_dict()))
    assert (sum(counts), min(counts) > 0) == (6 * strategy.plan.layout.size("replicate"), True)


def resuming_in_every_layout(first_layout):
    script = Script(frozen_at_first, grouped, before_step=thaw)
    with distcore.get_strategy("paddle", first_layout) as strategy:
        engine, model = script.start(strategy)
        script.train(engine, model, until=1)
        engine.save(FOLDER / "early", overwrite=True)
        script.train(engine, model, until=3)
        engine.save(FOLDER / "moving", extra={"tensor": paddle.ones([2])}, overwrite=True)
        engine.load(FOLDER / "early")  # from before the thawed layer had any state
        script.train(engine, model)
        script.compare(engine)
    for layout in LAYOUTS:
        with distcore.get_strategy("paddle", layout) as other:
            engine, model = dataclasses.replace(script, make_optimizer=lambda m: grouped(m, -1)).start(other, seed=9)
            assert engine.load(FOLDER / "moving")["tensor"].tolist() == [1, 1]
            script.train(engine, model)
            script.compare(engine)


def inference_only(strategy):
    engine, model = Script().start(strategy)
    Script().train(engine, model)
    engine.save(FOLDER / "trained", overwrite=True)
    frozen = strategy.engine(network)
    frozen.load(FOLDER / "trained")
    inputs = pair(BATCHES[2])[0]
    reference = network()
    reference.set_state_dict(Script().plain()[0])
    outputs = frozen.predict([inputs] * (1 + strategy.data_rank))
    assert len(outputs) == 1 + strategy.data_rank
    assert weight_difference({"": outputs[-1]}, {"": reference(inputs)}) < 1e-5
    with pytest.raises(distcore.DistcoreError, match="for inference"):
        frozen.step(inputs)
    wider = nn.Sequential(*{**dict(network().named_children()), "last": nn.Linear(8, 3)}.items())
    with pytest.raises(distcore.DistcoreError, match=r"last\.weight has the shape \[8, 2\]"):
        strategy.engine(wider).load(FOLDER / "trained")


def dropout_and_a_changed_rate_resume(strategy):
    script = Script(lambda: nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Dropout(0.2), nn.Linear(8, 2)))
    first, model = script.start(strategy)
    script.train(first, model, until=2)
    first.optimizer.set_lr(0.01)
    first.save(FOLDER / "random", overwrite=True)
    script.train(first, model)
    second, model = script.start(strategy, seed=9)
    second.load(FOLDER / "random")
    script.train(second, model)
    expected = first.full_state()
    state = second.full_state()
    assert not strategy.is_main or weight_difference(state, expected) == 0


class Counter(paddle.io.IterableDataset):
    def __init__(self, stop):
        self.stop = stop
        self.rows = np.roll(BATCHES[0], stop, axis=0)  # each rank's stream has other samples
        self.next = 0

    def __iter__(self):
        while self.next < self.stop:
            self.next += 1
            yield self.rows[self.next % 16, :4], self.rows[self.next % 16, 4:]

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def loaders(layout):
    def run(data, **options):
        engine, _ = Script().start(strategy)
        return [engine.step(*batch) for batch in engine.batches(data, **options)], engine

    with distcore.get_strategy("paddle", {**layout, "batch": {"global_size": 4}}) as strategy:
        rows = [(row[:4], row[4:]) for row in BATCHES[1]]
        before = np.random.get_state()[1].tolist(), np.random.get_state()[2]
        assert run(rows, num_workers=1, pin_memory=True)[0] == run(rows)[0]
        assert (np.random.get_state()[1].tolist(), np.random.get_state()[2]) == before
        length = 5 + 6 * strategy.data_rank
        whole, _ = run(Counter(length))
        assert run(Counter(length), num_workers=1)[0] == whole
        _, engine = run(rows, num_workers=1)
        (entry,) = engine._data.state().values()
        assert entry["identity"]["digests"], "with a worker, the dataset is known only by its length"
        engine, _ = Script().start(strategy)
        for batch in engine.batches(Counter(length)):
            engine.step(*batch)
            engine.save(FOLDER / "stream", overwrite=True)
            break
        engine.load(FOLDER / "stream")
        assert [engine.step(*batch) for batch in engine.batches(Counter(length))] == whole[1:]


def suspicious_habits_warn(strategy):
    def labels_loss(model, inputs, labels):
        return functional.cross_entropy(model(inputs), labels)

    model = network()
    model.eval()
    engine = strategy.engine(model, sgd, labels_loss)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            engine.step(pair(BATCHES[0][:4])[0], paddle.to_tensor([0, 0, 1, 1]))
    messages = [str(warning.message) for warning in caught if warning.category is distcore.DistcoreWarning]
    if strategy.is_main:
        assert sum("eval mode" in message for message in messages) == 1


def class_weights_give_the_whole_batchs_gradient(strategy):
    def loss_fn(model, inputs, targets):
        return functional.cross_entropy(model(inputs), targets.argmax(-1), paddle.to_tensor([1.0, 9.0]))

    Script(loss_fn=loss_fn)(strategy)


class Slowing(paddle.optimizer.SGD):
    """It keeps a count of its own, which only its ``state_dict`` has."""

    count = 0

    def step(self):
        self.count += 1
        self.set_lr(0.1 / self.count)
        super().step()

    def state_dict(self):
        return {**super().state_dict(), "count": self.count}

    def set_state_dict(self, state):
        self.count = state["count"]


def several_optimizers(layout):
    def make_optimizers(model):
        matrices, biases = ([param for param in model.parameters() if param.ndim == ndim] for ndim in (2, 1))
        schedule = paddle.optimizer.lr.StepDecay(0.02, step_size=2, gamma=0.5)
        return Slowing(0.1, matrices), paddle.optimizer.Lamb(schedule, parameters=biases, epsilon=1e-2), schedule

    script = Script(make_optimizer=make_optimizers)
    folder = FOLDER / f"several-{next(FOLDER_NUMBERS)}"
    with distcore.get_strategy("paddle", {**layout, "gradient_clipping": 0.3}) as strategy:
        engine, model = script.start(strategy)
        script.train(engine, model, until=3)
        engine.save(folder)
    with distcore.get_strategy("paddle", {**LAYOUTS[0], "gradient_clipping": 0.3}) as strategy:
        engine, model = script.start(strategy, seed=9)
        engine.load(folder)
        script.train(engine, model)
        script.compare(engine)


class Normalised(paddle.optimizer.SGD):
    """Its step size comes from all of its gradients."""

    def step(self):
        gradients = [parameter.grad for parameter in self._parameter_list if parameter.grad is not None]
        self.set_lr(0.1 / sum(float(gradient.square().sum()) for gradient in gradients) ** 0.5)
        super().step()


def optimizers_are_right_or_refused(strategy):
    script = Script(make_optimizer=lambda model: Normalised(0.1, model.parameters()))
    if strategy.plan.layout.size("shard") > 1 or strategy.plan.parallel.pipeline_stage > 1:
        with pytest.raises(distcore.ConfigError, match="Normalised combines its parameters"):
            script.start(strategy)
        with warnings.catch_warnings():
            warnings.simplefilter("error", distcore.DistcoreWarning)
            for name in ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSProp", "Rprop"):
                kind = getattr(paddle.optimizer, name)
                strategy.engine(network, lambda model, kind=kind: kind(0.01, parameters=model.parameters()))
    else:
        script(strategy)
    with pytest.raises(distcore.ConfigError, match="needs a closure"):
        strategy.engine(network, lambda model: paddle.optimizer.LBFGS(parameters=model.parameters()))
    with pytest.raises(distcore.ConfigError, match="is in both SGD and Momentum"):
        strategy.engine(network, lambda model: (sgd(model), momentum(model)))


def a_step_makes_one_exchange_or_two(layout):
    """Whatever moves no gradient or weight counts: it is of float64, of integers, or of objects."""

    def counting(function):
        def call(value, *arguments, **options):
            if getattr(value, "dtype", None) != paddle.float32:
                calls.append(function.__name__)
            return function(value, *arguments, **options)

        return call

    rows = [(row[:4], row[4:]) for row in np.concatenate(BATCHES * 3)]
    with distcore.get_strategy("paddle", {**layout, "batch": {"global_size": 16, "accumulation": 2}}) as strategy:
        engine, _ = Script().start(strategy)
        calls = []
        names = ("all_reduce", "all_gather_object", "broadcast_object_list")
        counts = []
        with mock.patch.multiple(paddle.distributed, **{n: counting(getattr(paddle.distributed, n)) for n in names}):
            for batch in engine.batches(rows):
                engine.step(*batch)
                strategy.should_stop()
                counts.append(len(calls))
                calls.clear()
        is_split = strategy.plan.layout.size("shard") > 1 or strategy.plan.parallel.pipeline_stage > 1
        expected = 2 if is_split else 1
        if strategy.is_distributed:
            assert counts[-5:-1] == [expected] * 4, counts


def a_save_goes_on_in_the_background(strategy):
    script = Script(make_optimizer=momentum)
    folder = FOLDER / f"background-{next(FOLDER_NUMBERS)}"
    engine, model = script.start(strategy)
    script.train(engine, model, until=2)
    has_trained_on = threading.Event()
    parts = distcore.TensorFile.parts

    def late_parts(file):
        assert has_trained_on.wait(100), "save() has waited for its files"
        yield from parts(file)

    with mock.patch.object(distcore.TensorFile, "parts", late_parts):
        engine.save(folder, wait=False)
    script.train(engine, model)
    has_trained_on.set()
    engine.load(folder)
    assert engine.steps == 2
    script.train(engine, model)
    script.compare(engine)


def the_usual_save_on_rank_0_is_refused(strategy):
    if strategy.plan.layout.size("shard") == strategy.plan.world_size > 1:
        model = network()
        model, optimizer = strategy.prepare(model, momentum(model))
        strategy.train_step(model, optimizer, *pair(BATCHES[0]), nn.MSELoss())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            own = optimizer.state_dict()
        assert any("only this rank's part" in str(warning.message) for warning in caught) == strategy.is_main
        optimizer.set_state_dict(own)
        saved = strategy.broadcast({name: tensor.numpy() for name, tensor in own.items()})
        if not strategy.is_main:
            for state in (saved, {f"renamed_{name}": array for name, array in saved.items()}):
                with pytest.raises(distcore.DistcoreError, match="one file for each rank"):
                    optimizer.set_state_dict(state)


def train_step_has_the_engines_guards(strategy):
    if strategy.plan.parallel.pipeline_stage == 1:
        script = Script(Branches, momentum)
        inner = script.seeded_model(0)
        model, optimizer = strategy.prepare(inner, momentum(inner))
        for batch in BATCHES:
            share = pair(share_of(strategy, batch))
            expected = float(mean_loss(inner, *share))
            assert strategy.train_step(model, optimizer, *share, nn.MSELoss()) == pytest.approx(expected, rel=1e-5)
        strategy.train_step(model, optimizer, share[0], share[1] * np.inf, nn.MSELoss())
        assert weight_difference(inner.state_dict(), *script.plain()) < 1e-6


def what_accelerators_use(strategy):
    """A CPU refuses the settings that lead to fp16's loss scale and to fleet's own update, so they are set directly."""
    script = Script(make_optimizer=momentum)
    engine, model = script.start(strategy)
    scale = engine._backend.losses.scale = distcore.LossScale(is_dynamic=True)
    scale.restore((1024.0, 1998))
    script.train(engine, model)
    script.compare(engine)
    assert scale.value == 2048

    whole = model = script.seeded_model(0)
    if strategy.plan.parallel.pipeline_stage > 1:
        model = PipelineLayer(list(whole), topology=fleet.get_hybrid_communicate_group().topology())
    own = [name for name, param in whole.named_parameters() if any(param is other for other in model.parameters())]
    engine = PreparedSteps(FleetSteppedBackend(strategy, *strategy.prepare(model, momentum(model)), scaler=None), model)
    for batch in BATCHES:
        engine.train_step(*pair(share_of(strategy, batch)), nn.MSELoss())
    assert (
        weight_difference(*({name: state[name] for name in own} for state in (whole.state_dict(), *script.plain())))
        < 1e-6
    )


CASES = (
    a_sparse_embedding,
    recurrent_layers,
    buffers_without_values,
    a_large_gradient,
    the_optimizers_own_clipping,
    tied_stages,
    short_ranks_run_no_filler,
    the_optimizers_state_is_split,
    inference_only,
    dropout_and_a_changed_rate_resume,
    suspicious_habits_warn,
    class_weights_give_the_whole_batchs_gradient,
    optimizers_are_right_or_refused,
    a_save_goes_on_in_the_background,
    the_usual_save_on_rank_0_is_refused,
    train_step_has_the_engines_guards,
    what_accelerators_use,
)

if __name__ == "__main__":
    first, count = map(int, sys.argv[3].split(":"))
    results = {"passed": [], "drawn": drawn.results(LAYOUTS, FOLDER, range(first, first + count))}
    for layout in LAYOUTS:
        with distcore.get_strategy("paddle", layout) as strategy:
            for case in CASES:
                case(strategy)
        resuming_in_every_layout(layout)
        loaders(layout)
        several_optimizers(layout)
        a_step_makes_one_exchange_or_two(layout)
        results["passed"].append(layout)
    (FOLDER / f"{distcore.get_environment().global_rank}.json").write_text(json.dumps(results))
