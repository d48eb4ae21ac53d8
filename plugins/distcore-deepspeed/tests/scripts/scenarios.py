"""Things that ordinary scripts do between steps. Each is done to an Engine and to plain PyTorch, side by side."""

import copy
import math
import warnings
from contextlib import contextmanager, suppress

import deepspeed
import habits
import torch
from torch import nn
from torch.nn import functional

import distcore
import distcore_deepspeed
from distcore.testing.weights import weight_difference

ROWS = 8
WIDTH = 9
OPTIMIZERS = {
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.05),
    "momentum": lambda groups: torch.optim.SGD(groups, lr=0.03, momentum=0.9, dampening=0.2, weight_decay=0.05),
    # The usual eps would turn the rounding of a gradient near zero into a whole step.
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.01, eps=1e-3, weight_decay=0.1),
    "nadam": lambda groups: torch.optim.NAdam(groups, lr=0.01, eps=1e-3),
    "adagrad": lambda groups: torch.optim.Adagrad(groups, lr=0.01, initial_accumulator_value=0.01),
}


class Experts(nn.Module):
    """A row's first number chooses its expert. One that gets no row is not in the graph."""

    def __init__(self, as_modules):
        super().__init__()
        for name in ("left", "right"):
            setattr(self, name, nn.Linear(4, WIDTH) if as_modules else nn.Parameter(torch.randn(4, WIDTH) / 2))

    def forward(self, x):
        output = 0
        for expert, rows in ((self.left, x[:, :1] < 0), (self.right, x[:, :1] >= 0)):
            if rows.any():
                output = output + rows * (expert(x) if isinstance(expert, nn.Module) else x @ expert)
        return output


def make_model(seed=0, as_modules=False):
    """Layer 2 is frozen in the optimizer, and layer 4 outside it. Layer 6 is outside it too, with a trainable bias."""
    torch.manual_seed(seed)
    layers = [layer for _ in range(4) for layer in (nn.Tanh(), nn.Linear(WIDTH, WIDTH))]
    model = nn.Sequential(Experts(as_modules), *layers, nn.Tanh(), nn.Linear(WIDTH, 2))
    model[2].requires_grad_(False)
    model[4].requires_grad_(False)
    model[6].weight.requires_grad_(False)
    return model


def make_optimizer(kind, is_reversed=False):
    def make(model):
        groups = [
            {"params": [*model[2].parameters()], "lr": 0.02},
            {"params": [*model[0].parameters(), *model[8].parameters()]},
            {"params": [*model[10].parameters()], "lr": 0.001},
        ]
        optimizer = OPTIMIZERS[kind](groups[::-1] if is_reversed else groups)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

    return make


def loss_fn(model, x, y):
    if y.isinf().any():
        raise OverflowError
    return functional.mse_loss(model(x).float(), y)


def batch(number, signs=None):
    """``signs`` chooses each row's expert; by default every micro-batch has both."""
    generator = torch.Generator().manual_seed(number)
    x = torch.randn(ROWS, 4, generator=generator)
    y = torch.randn(ROWS, 2, generator=generator)
    x[:, 0] = x[:, 0].abs() * torch.tensor(signs or [-1, 1] * (ROWS // 2))
    return x, y


def give_adagrad_its_new_parameters(optimizer):
    """In torch 2.11, plain Adagrad has no state for a group that was added later."""
    if isinstance(optimizer, torch.optim.Adagrad):
        new = [weight for group in optimizer.param_groups for weight in group["params"] if not optimizer.state[weight]]
        if new:
            optimizer.state.update(torch.optim.Adagrad(new, **optimizer.defaults).state)


class Plain:
    def __init__(self, optimizer, clipping, as_modules=False):
        self.model = make_model(as_modules=as_modules)
        self.clipping = clipping
        self.steps = 0
        self.optimizer, self.scheduler = make_optimizer(optimizer)(self.model)

    def step(self, x, y):
        self.steps += 1
        self.model.zero_grad()
        loss_fn(self.model, x, y).backward()
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        if nn.utils.clip_grad_norm_(parameters, self.clipping or math.inf).isfinite():
            give_adagrad_its_new_parameters(self.optimizer)
            self.optimizer.step()
            self.scheduler.step()


def share(trainer, tensor):
    if isinstance(trainer, Plain):
        return tensor
    return tensor.chunk(trainer.strategy.plan.layout.size("data"))[trainer.strategy.data_rank]


def step(trainer, signs=None):
    trainer.step(*(share(trainer, tensor) for tensor in batch(trainer.steps, signs)))


def one_expert_on_each_rank(trainer):
    step(trainer, [-1] * 4 + [1] * 4)


def one_expert_on_one_rank(trainer):
    step(trainer, [-1] * 7 + [1])


def an_unused_expert(trainer):
    step(trainer, [1] * ROWS)


def short_batches(trainer):
    """First one rank is short of a micro-batch, and then both are."""
    for rows in (3, 2):
        trainer.step(*(share(trainer, tensor[:rows]) for tensor in batch(trainer.steps)))


def clamp(trainer):
    with torch.no_grad():
        trainer.model[8].weight.clamp_(-0.2, 0.2)
        trainer.model[10].bias.add_(0.5)
    step(trainer)


def clamp_data(trainer):
    for parameter in trainer.model.parameters():
        parameter.data.clamp_(-0.25, 0.3)
    step(trainer)


def assign_data(trainer):
    for parameter in trainer.model[8].parameters():
        parameter.data = parameter.data * 0.9
    step(trainer)


def edit_after_a_forward_pass(trainer):
    if isinstance(trainer, Plain) or trainer.strategy.plan.parallel.pipeline_stage == 1:
        with torch.no_grad():
            trainer.model(batch(99)[0])
    trainer.model[8].weight.data.neg_()
    step(trainer)


def a_backward_pass_between_steps(trainer):
    if isinstance(trainer, Plain) or trainer.strategy.plan.parallel.pipeline_stage == 1:
        loss_fn(trainer.model, *batch(99)).backward()
    step(trainer)


def a_nan_on_one_rank(trainer):
    x, y = batch(trainer.steps)
    y[-1, 0] = math.nan
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", distcore.DistcoreWarning)
        trainer.step(share(trainer, x), share(trainer, y))


def a_step_that_fails(trainer):
    """The loss function raises for the second micro-batch, and the script goes on."""
    if not isinstance(trainer, Plain) and trainer.strategy.plan.parallel.pipeline_stage == 1:
        x, y = (share(trainer, tensor) for tensor in batch(98))
        y[-1] = math.inf
        with suppress(OverflowError):
            trainer.step(x, y)
    step(trainer)


def thaw(trainer):
    trainer.model[2].requires_grad_(True)
    step(trainer)


def freeze(trainer):
    trainer.model[8].weight.requires_grad_(False)
    step(trainer)


def add_the_group(trainer):
    trainer.optimizer.add_param_group({"params": [*trainer.model[4].requires_grad_(True).parameters()], "lr": 0.03})


def add_a_group(trainer):
    add_the_group(trainer)
    step(trainer)


def set_a_rate(trainer):
    trainer.optimizer.param_groups[1]["lr"] = 0.004
    step(trainer)


HABITS = [
    *(step, one_expert_on_each_rank, clamp, a_backward_pass_between_steps, a_nan_on_one_rank, thaw, an_unused_expert),
    *(clamp_data, assign_data, add_a_group, one_expert_on_one_rank, freeze, edit_after_a_forward_pass, set_a_rate),
    *(a_step_that_fails, short_batches),
]


@contextmanager
def engine_for(config, optimizer="adamw", seed=0, is_reversed=False, as_modules=False):
    with distcore.get_strategy("deepspeed", {"batch": {"global_size": ROWS, "accumulation": 2}, **config}) as strategy:
        model = make_model(seed + strategy.environment.global_rank, as_modules)
        yield strategy.engine(model, optimizer and make_optimizer(optimizer, is_reversed), loss_fn)


def distance(engine, expected):
    state = engine.full_state()
    return weight_difference(state, expected) if engine.strategy.is_main else 0


def follow(config, optimizer, path, resumed_config):
    """Gives the distance from plain PyTorch after each habit, and after resuming with the groups reversed."""
    plain = Plain(optimizer, config.get("gradient_clipping"))
    distances = {}
    initial = copy.deepcopy(plain.model.state_dict())
    with engine_for(config, optimizer) as engine:
        for habit in HABITS:
            habit(engine)
            habit(plain)
            if habit not in (clamp, thaw):  # so that some habits follow a step, and not full_state()
                distances[habit.__name__] = distance(engine, plain.model.state_dict())
        engine.save(path)
    with engine_for(resumed_config, optimizer, seed=7, is_reversed=True) as engine:
        add_the_group(engine)
        engine.load(path)
        for trainer in (engine, plain):  # only after the load, so the frozen layer's state must have been kept
            trainer.model[8].requires_grad_(True)
            thaw(trainer)
            step(trainer)
        state = engine.full_state()
    if state:
        distances["resume"] = weight_difference(state, plain.model.state_dict(), initial)
    return distances


def one_habit(config, habit):
    plain = Plain("adamw", None)
    with engine_for(config) as engine:
        for trainer in (engine, plain):
            for action in (step, globals()[habit], step):
                action(trainer)
        return distance(engine, plain.model.state_dict())


def empty_share(config):
    """An epoch's last batch is one sample, which leaves a rank with none and an expert unused."""
    plain = Plain("momentum", None)
    x, y = (torch.cat(parts)[: ROWS + 1] for parts in zip(batch(0), batch(1), strict=True))
    with engine_for(config, "momentum") as engine:
        for values in engine.batches(torch.utils.data.TensorDataset(x, y), epochs=2, shuffle=False):
            engine.step(*values)
        for rows in [slice(ROWS), slice(ROWS, None)] * 2:
            plain.step(x[rows], y[rows])
        return distance(engine, plain.model.state_dict())


def drawn(config, seed, without, path):
    """A script of the differential test that all backends on torch share."""
    script = habits.draw(seed, without)
    with distcore.get_strategy("deepspeed", config | script.config) as strategy, warnings.catch_warnings():
        warnings.simplefilter("ignore", distcore.DistcoreWarning)
        return habits.difference(script, strategy, path) | {"script": repr(script)}


def in_half_precision(config, path):
    """Rounding hides small errors, so this looks at what must hold exactly."""

    def changed(before, after):
        return sorted(name for name in before if not torch.equal(before[name].float(), after[name].float()))

    def run(habit):
        before = engine.full_state()
        habit(engine)
        return changed(before, engine.full_state())

    with engine_for(config, "adamw") as engine:
        results = {"rounded": changed(engine.full_state(), make_model().state_dict())}
        results |= {habit.__name__: run(habit) for habit in (step, a_nan_on_one_rank, an_unused_expert, thaw)}
        one_expert_on_each_rank(engine)
        clamp_data(engine)
        results["largest"] = max((weights.max().item() for weights in engine.full_state().values()), default=0)
        engine.save(path)
        step(engine)
        expected = engine.full_state()
    with engine_for(config, "adamw", seed=7) as engine:
        engine.load(path)
        thaw(engine)
        return results | {"resume": distance(engine, expected)}


def expert_modules(config, warm_up=0):
    plain = Plain("adamw", None, as_modules=True)
    with engine_for(config, as_modules=True) as engine:
        for trainer in (engine, plain):
            for _ in range(warm_up):
                step(trainer)
            one_expert_on_each_rank(trainer)
            step(trainer)
        return distance(engine, plain.model.state_dict())


def load_for_inference(config, path):
    with engine_for(config, "adamw") as trained, engine_for(config, None, seed=7) as engine:
        step(trained)
        trained.save(path)
        engine.load(path)
        losses = [trainer.evaluate([batch(5)]) for trainer in (trained, engine)]
        return max(distance(engine, trained.full_state()), abs(losses[0] - losses[1]))


def unusual_optimizers(config, kind):
    def make(model):
        extra = [nn.Parameter(torch.ones(3))] if kind == "outside" else []
        return torch.optim.SGD([*model.parameters(), *extra], 0.1)

    with distcore.get_strategy("deepspeed", config) as strategy:
        engine = strategy.engine(make_model(), make, loss_fn)
        engine.model[2].requires_grad_(True)
        engine.backward(loss_fn(engine.model, *batch(0)))


def under_a_loop_of_deepspeeds(config):
    """ZeroGuard on an engine that the script drives itself, with DeepSpeed's own accumulation."""
    plain = Plain("adamw", None)
    with distcore.get_strategy("deepspeed", {"batch": {"global_size": ROWS, "accumulation": 2}, **config}) as strategy:
        model = make_model()
        optimizer, _ = make_optimizer("adamw")(model)
        members = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        optimizer.param_groups[0]["params"] = []
        native = deepspeed.initialize(model=model, optimizer=optimizer, config=strategy.native)[0]
        guard = distcore_deepspeed.ZeroGuard(native, strategy, members)
        plain.scheduler.gamma = 1
        for number, signs in enumerate([None, [-1] * 4 + [1] * 4, [1] * ROWS, None]):
            x, y = batch(number, signs)
            plain.step(x, y)
            for part in range(2 * strategy.data_rank, 2 * strategy.data_rank + 2):
                native.backward(loss_fn(native, x.chunk(4)[part], y.chunk(4)[part]))
                native.step()
            for edited in (model, plain.model):
                edited[10].bias.data.add_(0.1)
        guard.require_no_new_parameters()
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            difference = weight_difference(model.state_dict(), plain.model.state_dict())
        model[2].requires_grad_(True)
        try:
            guard.require_no_new_parameters()
        except distcore.DistcoreError as error:
            return difference, str(error)
        return difference, None
