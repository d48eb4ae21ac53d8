"""What ordinary scripts do, each trained by the Engine with a resume on the way, and by plain MindSpore."""

import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import mindspore
import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.experimental import optim

#: The global batches: one that splits unevenly, one that leaves a rank without a sample, and a short one.
SIZES = (12, 7, 1, 12, 3, 12)
RESUMED_AT = 3


class Network(nn.Cell):
    def __init__(self, seed):
        super().__init__()
        generator = np.random.default_rng(seed)

        def dense(inputs, outputs):  # multiples of 1/64, which bf16 holds exactly
            shapes = (outputs, inputs), (outputs,)
            values = [Tensor(generator.integers(-40, 40, shape) / 64, mindspore.float32) for shape in shapes]
            return nn.Dense(inputs, outputs, *values)

        self.body = dense(4, 6)
        self.head = dense(6, 2)
        self.rare = dense(4, 2)

    def construct(self, inputs):
        return self.head(ops.tanh(self.body(inputs)))


def in_bf16(seed):
    model = Network(seed)
    for parameter in model.get_parameters():
        parameter.set_dtype(mindspore.bfloat16)
    return model


def mean_loss(model, inputs, targets):
    return ops.mse_loss(model(inputs), targets)


def masked_loss(model, inputs, targets):
    mask = (targets > -0.5).float()
    return (ops.square(model(inputs) - targets) * mask).sum(), mask.sum()


def branching_loss(model, inputs, targets):
    """Few micro-batches have such a sample, so most passes leave ``rare`` unused."""
    outputs = model(inputs)
    is_rare = (inputs[:, :1] > 1).float()
    if is_rare.asnumpy().any():
        outputs = outputs + is_rare * model.rare(inputs)
    return nn.MSELoss()(outputs, targets)


def groups(model, is_resumed):
    slow = {"params": model.body.trainable_params(), "lr": 1e-3}
    fast = {"params": model.head.trainable_params() + model.rare.trainable_params(), "lr": 0.05}
    return [fast, slow] if is_resumed else [slow, fast]


def sgd(model, is_resumed):
    return nn.SGD(model.trainable_params(), 0.1)


def reordered_sgd(model, is_resumed):
    return nn.SGD(groups(model, is_resumed), momentum=0.9)


def adam_with_a_schedule(model, is_resumed):
    """The resumed job has made its schedule longer."""
    return nn.Adam(model.trainable_params(), [0.01 / step for step in range(1, 20 if is_resumed else 10)], eps=1e-3)


def reordered_with_a_scheduler(model, is_resumed):
    optimizer = optim.SGD(groups(model, is_resumed), lr=0.1, momentum=0.9)
    return optimizer, optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)


def two_with_schedulers(model, is_resumed):
    slow, fast = (optim.SGD([group], lr=0.1, momentum=0.9) for group in groups(model, False))
    return slow, fast, optim.lr_scheduler.StepLR(slow, 2, 0.5), optim.lr_scheduler.ExponentialLR(fast, 0.8)


def clamp(model, step):
    model.head.weight.set_data(ops.clamp(model.head.weight, -0.3, 0.3))


def clamp_in_place(model, step):
    """For the reference: after ``set_data``, a plain optimizer's updates no longer reach the weight."""
    ops.assign(model.head.weight, ops.clamp(model.head.weight, -0.3, 0.3))


def thaw(model, step):
    model.body.weight.requires_grad = step not in (0, 1, 4)


@dataclass(frozen=True)
class Case:
    mode: str = "pynative"
    make_model: Callable = Network
    make_optimizer: Callable = sgd
    loss_fn: Callable = mean_loss
    before_step: Callable = lambda model, step: None
    accumulation: int = 3
    clipping: float | None = None


def drawn(seed):
    choose = random.Random(seed).choice
    return Case(
        mode=choose(["pynative", "pynative", "graph"]),
        make_model=choose([Network, in_bf16]),
        make_optimizer=choose([sgd, reordered_sgd, adam_with_a_schedule, reordered_with_a_scheduler]),
        loss_fn=choose([mean_loss, masked_loss, branching_loss]),
        before_step=choose([Case.before_step, clamp, thaw]),
        accumulation=choose([1, 2, 3, 6]),
        clipping=choose([None, 0.5]),
    )


def cases(first_seed, count):
    return {
        "accumulation": Case(),
        "sums and weights": Case(loss_fn=masked_loss),
        "an unused layer": Case(loss_fn=branching_loss),
        "bf16 weights": Case(make_model=in_bf16),
        "reordered groups": Case(make_optimizer=reordered_sgd, before_step=clamp),
        "a longer schedule": Case(make_optimizer=adam_with_a_schedule),
        "a scheduler": Case(make_optimizer=reordered_with_a_scheduler, before_step=thaw),
        "two optimizers": Case(make_optimizer=two_with_schedulers, clipping=0.5),
        "thawing in a graph": Case("graph", loss_fn=masked_loss, before_step=thaw, accumulation=1),
        "clamping in a graph": Case("graph", loss_fn=branching_loss, before_step=clamp, accumulation=6),
    } | {f"seed {seed}": drawn(seed) for seed in range(first_seed, first_seed + count)}


def samples(step):
    generator = np.random.default_rng(step)
    return [generator.normal(size=(SIZES[step], columns)).astype(np.float32) for columns in (4, 2)]


def weights(model):
    return {name: parameter.tolist() for name, parameter in model.parameters_and_names()}


def train_plainly(case):
    model = Network(0)
    made = case.make_optimizer(model, False)
    parts = made if isinstance(made, tuple) else (made,)
    optimizers = [part for part in parts if isinstance(part, nn.Cell)]
    parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters]

    def forward(*batch):
        loss = case.loss_fn(model, *batch)
        return loss[0] / loss[1] if isinstance(loss, tuple) else loss

    losses = []
    for step in range(len(SIZES)):
        (clamp_in_place if case.before_step is clamp else case.before_step)(model, step)
        loss, gradients = mindspore.value_and_grad(forward, None, parameters)(*map(Tensor, samples(step)))
        norm = np.sqrt(sum(np.square(gradient.asnumpy()).sum() for gradient in gradients))
        factor = min(1.0, float((case.clipping or np.inf) / norm))
        clipped = {id(parameter): gradient * factor for parameter, gradient in zip(parameters, gradients, strict=True)}
        for optimizer in optimizers:
            optimizer(tuple(clipped[id(parameter)] for parameter in optimizer.parameters))
        losses.append(float(loss))
        for scheduler in parts[len(optimizers) :]:
            scheduler.step()
    return {"weights": weights(model), "losses": losses, "initial": weights(Network(0))}


def train(case, checkpoint):
    import distcore

    batch = {"global_size": max(SIZES), "accumulation": case.accumulation}
    config = {"batch": batch, "gradient_clipping": case.clipping, "mindspore": {"mode": case.mode}}
    warnings.filterwarnings("ignore", "the checkpoint has a position")  # each step has a dataset of its own
    with distcore.get_strategy("mindspore", config) as strategy:

        def make_engine(is_resumed):
            model = case.make_model(strategy.data_rank + 5 * is_resumed)
            return strategy.engine(model, lambda model: case.make_optimizer(model, is_resumed), case.loss_fn)

        engine = make_engine(False)
        losses = []
        for step in range(len(SIZES)):
            if step == RESUMED_AT:
                engine.save(checkpoint, wait=False)
                for batch in engine.batches(list(zip(*samples(step), strict=True))):  # which must not reach the save
                    engine.step(*batch)
                engine.load(checkpoint)  # it waits
                engine = make_engine(True)
                engine.load(checkpoint)
            case.before_step(engine.model, step)
            for batch in engine.batches(list(zip(*samples(step), strict=True)), seed=step):
                losses.append(engine.step(*batch))
        return {"weights": weights(engine.model), "losses": losses}


def train_with_batch_norm(folder):
    """Also a loss function that counts its samples, which a compiled one could not, and ranks with different models."""
    import distcore

    seen = []

    def counting_loss(model, inputs, targets):
        seen.append(len(inputs))
        return mean_loss(model, inputs, targets)

    config = {"batch": {"global_size": 6}, "mindspore": {"mode": "graph"}}
    with distcore.get_strategy("mindspore", config) as strategy, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = nn.SequentialCell(nn.Dense(4, 2), nn.BatchNorm1d(2))
        engine = strategy.engine(model, lambda model: sgd(model, False), counting_loss)
        for batch in engine.batches(list(zip(*samples(0), strict=True))):
            engine.step(*batch)
        held_out = samples(1)
        loss = engine.evaluate(engine.batches(list(zip(*held_out, strict=True))))
        file = engine.export(folder / "exported")
        try:
            strategy.engine(nn.Dense(4, 2 + strategy.data_rank))
        except distcore.DistcoreError as error:
            refusal = str(error)
        count = strategy.all_reduce(sum(seen))
    exported = nn.SequentialCell(nn.Dense(4, 2), nn.BatchNorm1d(2))
    assert mindspore.load_param_into_net(exported, mindspore.load_checkpoint(str(file))) == ([], [])
    return {
        "losses": [loss, float(mean_loss(exported, *map(Tensor, held_out)))],
        "statistics": exported[1].moving_mean.tolist(),
        "samples": count,
        "warnings": [str(warning.message) for warning in caught if warning.category is distcore.DistcoreWarning],
        "refusal": refusal,
    }
