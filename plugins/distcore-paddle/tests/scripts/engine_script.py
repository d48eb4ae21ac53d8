"""A training script that can run on an Engine, or in one process of plain Paddle for comparison."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

from distcore.testing import weight_difference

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
    batches: Sequence = tuple(BATCHES)

    def seeded_model(self, seed):
        paddle.seed(seed)
        return self.make_model()

    def plain(self, clipping=None):
        model = self.seeded_model(0)
        if any(parameter.dtype != paddle.float32 for parameter in model.parameters()):
            model.to(dtype="float32")
        first = arrays(model.state_dict())
        made = self.make_optimizer(model)
        parts = made if isinstance(made, tuple) else (made,)
        optimizers = [part for part in parts if isinstance(part, paddle.optimizer.Optimizer)]
        for step, batch in enumerate(self.batches):
            self.before_step(step, model, optimizers[0])
            loss = self.loss_fn(model, *pair(batch))
            (loss[0] / loss[1] if isinstance(loss, tuple) else loss).backward()
            gradients = [
                param.grad for param in model.parameters() if param.grad is not None and not param.stop_gradient
            ]
            norm = (
                sum(float(gradient.square().sum()) for gradient in gradients if not gradient.is_selected_rows()) ** 0.5
            )
            if math.isfinite(norm):
                if clipping:
                    with paddle.no_grad():
                        for gradient in gradients:
                            gradient.scale_(min(1.0, clipping / norm))
                for part in sorted(parts, key=lambda part: part not in optimizers):
                    part.step()
            for optimizer in optimizers:
                optimizer.clear_grad()
        return arrays(model.state_dict()), first

    def start(self, strategy, seed=None):
        model = self.seeded_model(strategy.environment.global_rank if seed is None else seed)
        return strategy.engine(model, self.make_optimizer, self.loss_fn), model

    def train(self, engine, model, until=None):
        for step in range(engine.steps, until or len(self.batches)):
            self.before_step(step, model, engine.optimizer)
            engine.step(*pair(share_of(engine.strategy, self.batches[step])))

    def difference(self, engine):
        """How far the Engine's weights are from the plain process's. Only the main rank has them."""
        state = engine.full_state()
        strategy = engine.strategy
        return weight_difference(state, *self.plain(strategy.plan.gradient_clipping)) if strategy.is_main else 0.0

    def compare(self, engine):
        assert self.difference(engine) < 1e-6

    def __call__(self, strategy):
        engine, model = self.start(strategy)
        self.train(engine, model)
        self.compare(engine)


def share_of(strategy, batch):
    return np.array_split(batch, strategy.plan.parallel.data_parallel)[strategy.data_rank]


def weighted_loss(model, inputs, targets):
    counted = (targets > -0.5).astype("float32")
    return ((model(inputs) - targets).square() * counted).sum(), counted.sum()


def grouped(model, order=1):
    weights, biases = ([param for param in model.parameters() if param.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": weights, "weight_decay": 0.1}, {"params": biases, "learning_rate": 0.1}]
    scheduler = paddle.optimizer.lr.StepDecay(0.01, step_size=2, gamma=0.5)
    return paddle.optimizer.AdamW(scheduler, parameters=groups[::order], epsilon=1e-3), scheduler


class Branches(nn.Layer):
    """A micro-batch uses only the branches that its samples choose, and nothing uses ``spare``."""

    def __init__(self, outputs=2):
        super().__init__()
        self.branches = nn.LayerList([nn.Linear(4, outputs) for _ in range(6)])
        self.spare = nn.Linear(4, outputs)

    def forward(self, inputs):
        return paddle.stack([self.branches[int(abs(float(row[0])) * 2.5) % 6](row) for row in inputs])
