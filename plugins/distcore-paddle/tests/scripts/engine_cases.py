"""Ordinary scripts' habits, on an Engine in each layout that argv gives, against one process of plain Paddle.

The arguments are a folder, the layouts as JSON, and the number of combinations to draw for each layout.
"""

import dataclasses
import json
import random
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc
from paddle.nn import functional

import distcore
from distcore.testing import weight_difference
from distcore_paddle.collective.prepared import FleetSteppedEngine
from distcore_paddle.collective.update import LossScale

FOLDER, LAYOUTS = Path(sys.argv[1]), json.loads(sys.argv[2])
#: The sizes of the global batches: full, uneven, and too small for every micro-batch to have a sample.
SIZES = (16, 13, 5, 16, 9, 16)
BATCHES = [np.random.default_rng(step).normal(size=(size, 6)).astype("float32") for step, size in enumerate(SIZES)]


def pair(batch):
    return paddle.to_tensor(batch[:, :4]), paddle.to_tensor(batch[:, 4:])


def network():
    layers = {"first": nn.Linear(4, 8), "bend": nn.Tanh(), "middle": nn.Linear(8, 8), "last": nn.Linear(8, 2)}
    return nn.Sequential(*layers.items())


def mean_loss(model, inputs, targets):
    return functional.mse_loss(model(inputs), targets)


def sgd(model, **options):
    return paddle.optimizer.SGD(0.05, parameters=model.parameters(), **options)


def momentum(model):
    return paddle.optimizer.Momentum(0.05, parameters=model.parameters(), weight_decay=0.01)


def arrays(state):
    return {name: tensor.astype("float32").numpy().copy() for name, tensor in state.items()}


@dataclasses.dataclass(frozen=True)
class Script:
    make_model: Callable = network
    make_optimizer: Callable = sgd
    loss_fn: Callable = mean_loss
    #: Called with the step, the whole model and the optimizer before each step.
    before_step: Callable = lambda step, model, optimizer: None
    has_stages: bool = True

    def seeded_model(self, seed):
        paddle.seed(seed)
        return self.make_model()

    def plain(self, clipping=None):
        model = self.seeded_model(0)
        model.to(dtype="float32")
        first, made = arrays(model.state_dict()), self.make_optimizer(model)
        optimizer, scheduler = made if isinstance(made, tuple) else (made, None)
        for step, batch in enumerate(BATCHES):
            self.before_step(step, model, optimizer)
            loss = self.loss_fn(model, *pair(batch))
            (loss[0] / loss[1] if isinstance(loss, tuple) else loss).backward()
            if clipping:
                gradients = [each.grad for each in model.parameters() if each.grad is not None and each.trainable]
                norm = sum(float(gradient.square().sum()) for gradient in gradients) ** 0.5
                with paddle.no_grad():
                    for gradient in gradients:
                        gradient.scale_(min(1.0, clipping / norm))
            optimizer.step()
            optimizer.clear_grad()
            scheduler and scheduler.step()
        return arrays(model.state_dict()), first

    def start(self, strategy, seed=None):
        model = self.seeded_model(strategy.environment.global_rank if seed is None else seed)
        return strategy.engine(model, self.make_optimizer, self.loss_fn), model

    def train(self, engine, model, until=None):
        for step in range(engine.steps, until or len(BATCHES)):
            self.before_step(step, model, engine.optimizer)
            engine.step(*pair(share_of(engine.strategy, BATCHES[step])))

    def compare(self, engine):
        state, (expected, first) = engine.full_state(), self.plain(engine.strategy.plan.gradient_clipping)
        if engine.strategy.is_main:
            assert weight_difference(state, expected, first) < 1e-6

    def __call__(self, strategy):
        if self.has_stages or strategy.plan.parallel.pipeline_stage == 1:
            engine, model = self.start(strategy)
            self.train(engine, model)
            self.compare(engine)


def share_of(strategy, batch):
    return np.array_split(batch, strategy.plan.parallel.data_parallel)[strategy.data_rank]


def weighted_loss(model, inputs, targets):
    counted = (targets > -0.5).astype("float32")
    return ((model(inputs) - targets).square() * counted).sum(), counted.sum()


def frozen_at_first():
    model = network()
    for parameter in model.first.parameters():
        parameter.stop_gradient = True
    return model


def thaw(step, model, optimizer):
    for parameter in model.first.parameters():
        parameter.stop_gradient = step < 2
    model.last.bias.stop_gradient = step >= 4


def clamp(step, model, optimizer):
    model.middle.weight.set_value(model.middle.weight.clip(-0.3, 0.3))


def grouped(model, order=1):
    weights, biases = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": weights, "weight_decay": 0.1}, {"params": biases, "learning_rate": 0.1}]
    scheduler = paddle.optimizer.lr.StepDecay(0.01, step_size=2, gamma=0.5)
    return paddle.optimizer.AdamW(scheduler, parameters=groups[::order], epsilon=1e-3), scheduler


def add_group(step, model, optimizer):
    if step == 2:
        optimizer._add_param_group({"params": model.first.parameters(), "learning_rate": 0.5})


class Branches(nn.Layer):
    """A micro-batch uses only the branches that its samples choose, and nothing uses ``spare``."""

    def __init__(self):
        super().__init__()
        self.branches, self.spare = nn.LayerList([nn.Linear(4, 2) for _ in range(6)]), nn.Linear(4, 2)

    def forward(self, inputs):
        return paddle.stack([self.branches[int(abs(float(row[0])) * 2.5) % 6](row) for row in inputs])


class Lookup(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 2, sparse=True)

    def forward(self, inputs):
        return self.table((inputs[:, 0].abs() * 4).astype("int64") % 9)


def in_bf16():
    model = network()
    model.to(dtype="bfloat16")
    return model


def own_clipping(model):
    return sgd(model, grad_clip=nn.ClipGradByGlobalNorm(0.2))


SCRIPTS = {
    "plain SGD on uneven batches": Script(),
    "a summed loss with its weight": Script(loss_fn=weighted_loss),
    "thawing and freezing": Script(frozen_at_first, momentum, before_step=thaw),
    "clamping between steps": Script(make_optimizer=momentum, before_step=clamp),
    "parameter groups and a schedule": Script(make_optimizer=grouped),
    "a group added later": Script(
        make_optimizer=lambda model: paddle.optimizer.SGD(0.05, parameters=[{"params": model.last.parameters()}]),
        before_step=lambda step, model, optimizer: (model.clear_gradients(False), add_group(step, model, optimizer)),
        has_stages=False,
    ),
    "different parameters on different ranks": Script(Branches, momentum, has_stages=False),
    "a sparse embedding": Script(Lookup, has_stages=False),
    "bf16 weights": Script(in_bf16),
    "the optimizer's own clipping": Script(make_optimizer=own_clipping),
}


def stale_gradients(strategy):
    if strategy.plan.parallel.pipeline_stage == 1:
        script = Script(before_step=lambda step, model, _: model(pair(BATCHES[0])[0]).sum().backward())
        engine, model = script.start(strategy)
        script.train(engine, model)
        Script().compare(engine)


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
    assert any("each micro-batch" in str(each.message) for each in caught) == strategy.is_main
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
        engine.save(FOLDER / "early")
        script.train(engine, model, until=3)
        engine.save(FOLDER / "moving", extra={"tensor": paddle.ones([2])})
        engine.load(FOLDER / "early")  # from before the thawed layer had any state
        script.train(engine, model)
        script.compare(engine)
    for layout in LAYOUTS.values():
        with distcore.get_strategy("paddle", layout) as other:
            engine, model = dataclasses.replace(script, make_optimizer=lambda m: grouped(m, -1)).start(other, seed=9)
            assert engine.load(FOLDER / "moving")["tensor"].tolist() == [1, 1]
            script.train(engine, model)
            script.compare(engine)


def inference_only(strategy):
    engine, model = Script().start(strategy)
    Script().train(engine, model)
    engine.save(FOLDER / "trained")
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
    first.save(FOLDER / "random")
    script.train(first, model)
    second, model = script.start(strategy, seed=9)
    second.load(FOLDER / "random")
    script.train(second, model)
    expected, state = first.full_state(), second.full_state()
    assert not strategy.is_main or weight_difference(state, expected) == 0


class Counter(paddle.io.IterableDataset):
    def __init__(self, stop):
        self.stop, self.next = stop, 0

    def __iter__(self):
        while self.next < self.stop:
            self.next += 1
            yield BATCHES[0][self.next % 16, :4], BATCHES[0][self.next % 16, 4:]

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
        engine, _ = Script().start(strategy)
        for batch in engine.batches(Counter(length)):
            engine.step(*batch)
            engine.save(FOLDER / "stream")
            break
        engine.load(FOLDER / "stream")
        assert [engine.step(*batch) for batch in engine.batches(Counter(length))] == whole[1:]


def suspicious_habits_warn(strategy):
    def labels_loss(model, inputs, labels):
        return functional.cross_entropy(model(inputs), labels)

    engine = strategy.engine(lambda: (model := network(), model.eval())[0], sgd, labels_loss)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            engine.step(pair(BATCHES[0][:4])[0], paddle.to_tensor([0, -100, 1, 1]))
    messages = [str(each.message) for each in caught if each.category is distcore.DistcoreWarning]
    if strategy.is_main:
        assert sum("eval mode" in message for message in messages) == 1
        assert sum("ignored labels" in message for message in messages) == 1


def the_usual_save_on_rank_0_is_refused(strategy):
    if strategy.plan.layout.size("shard") == strategy.plan.world_size > 1:
        model = network()
        model, optimizer = strategy.prepare(model, momentum(model))
        strategy.train_step(model, optimizer, *pair(BATCHES[0]), nn.MSELoss())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            own = optimizer.state_dict()
        assert any("only this rank's part" in str(each.message) for each in caught) == strategy.is_main
        optimizer.set_state_dict(own)
        saved = strategy.broadcast({name: tensor.numpy() for name, tensor in own.items()})
        if not strategy.is_main:
            with pytest.raises(distcore.DistcoreError, match="one file for each rank"):
                optimizer.set_state_dict(saved)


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
    engine._loss_scale = LossScale(1024.0, good_steps=1998)
    engine.losses.scale = 1024.0
    script.train(engine, model)
    script.compare(engine)
    assert engine.losses.scale == 2048

    whole = model = script.seeded_model(0)
    if strategy.plan.parallel.pipeline_stage > 1:
        model = PipelineLayer(list(whole), topology=fleet.get_hybrid_communicate_group().topology())
    own = [name for name, each in whole.named_parameters() if any(each is other for other in model.parameters())]
    engine = FleetSteppedEngine(strategy, *strategy.prepare(model, momentum(model)), scaler=None)
    for batch in BATCHES:
        engine.train_step(*pair(share_of(strategy, batch)), nn.MSELoss())
    assert (
        weight_difference(*({name: state[name] for name in own} for state in (whole.state_dict(), *script.plain())))
        < 1e-6
    )


def drawn_combinations(layout):
    generator = random.Random(str(layout))
    for _ in range(int(sys.argv[3])):
        model, before_step = generator.choice([(frozen_at_first, thaw), (network, clamp)])
        optimizer, loss = generator.choice([sgd, momentum, grouped]), generator.choice([mean_loss, weighted_loss])
        terms = {"batch": {"accumulation": generator.randint(1, 4)}, "gradient_clipping": generator.choice([None, 0.3])}
        with distcore.get_strategy("paddle", {**layout, **terms}) as drawn:
            Script(model, optimizer, loss, before_step)(drawn)


CASES = SCRIPTS | {
    case.__name__.replace("_", " "): case
    for case in (
        stale_gradients,
        tied_stages,
        short_ranks_run_no_filler,
        the_optimizers_state_is_split,
        inference_only,
        dropout_and_a_changed_rate_resume,
        suspicious_habits_warn,
        the_usual_save_on_rank_0_is_refused,
        train_step_has_the_engines_guards,
        what_accelerators_use,
    )
}


def passed(layout_name, case):
    if distcore.get_environment().global_rank == 0:
        print(f"passed: {layout_name}: {case}", flush=True)


for layout_name, layout in LAYOUTS.items():
    with distcore.get_strategy("paddle", layout) as strategy:
        for name, case in CASES.items():
            case(strategy)
            passed(layout_name, name)
    for case in (resuming_in_every_layout, loaders, drawn_combinations):  # these set up jobs of their own
        case(layout)
        passed(layout_name, case.__name__)
