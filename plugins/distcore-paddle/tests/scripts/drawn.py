"""Draw scripts with the habits of real ones, train them in each layout, and measure each against plain Paddle."""

import dataclasses
import random
import traceback
import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import numpy as np
import paddle
from engine_script import BATCHES, Branches, Script, mean_loss, pair, share_of, weighted_loss
from paddle import nn
from paddle import optimizer as optimizers
from paddle.distributed import fleet

import distcore
from distcore.testing import weight_difference

HABITS = {
    "tied": "A layer is used twice.",
    "branch": "Each sample goes through one of six layers, so ranks differ, and a seventh is never used.",
    "bf16_weights": "The model was stored in bf16.",
    "thaw": "A layer that the optimizer holds is frozen until step 2.",
    "add_group": "A frozen layer joins the optimizer at step 2.",
    "freeze": "A bias is frozen at step 1, and thawed again at step 4.",
    "clamp": "A weight is clamped between steps.",
    "groups": "Weights and biases have different learning rates.",
    "weighted": "The loss is (sum, weight).",
    "stray_backward": "A backward pass between steps leaves gradients behind.",
    "evaluate": "The script evaluates between steps, on uneven shares.",
    "nan": "One sample of the first step gives a NaN gradient.",
    "own_loop": "The script calls backward() and update().",
    "scheduler": "The learning rate decays.",
    "resume": "The job is saved at step 3, and a new Engine continues from there.",
    "train_step": "The script uses prepare() and train_step() instead of an Engine.",
}
NOT_IN_A_PIPELINE = {"tied", "add_group", "stray_backward", "own_loop"}
#: train_step() takes a mean, and leaves schedulers and checkpoints to the script. fleet's wrappers refuse groups.
WITH_TRAIN_STEP = {"train_step", "tied", "branch", "thaw", "freeze", "clamp", "stray_backward", "nan"}
# The usual epsilon would turn the rounding of a gradient near zero into a whole step.
OPTIMIZERS = {
    "sgd": optimizers.SGD,
    "momentum": partial(optimizers.Momentum, weight_decay=0.1),
    "nesterov": partial(optimizers.Momentum, use_nesterov=True),
    "adamw": partial(optimizers.AdamW, epsilon=0.1, weight_decay=0.1),
    "amsgrad": partial(optimizers.Adam, epsilon=0.1, amsgrad=True),
    "nadam": partial(optimizers.NAdam, epsilon=0.1),
    "adamax": partial(optimizers.Adamax, epsilon=0.1),
    "adagrad": partial(optimizers.Adagrad, epsilon=0.1),
    "rmsprop": partial(optimizers.RMSProp, epsilon=0.1, momentum=0.5, centered=True),
    "lamb": partial(optimizers.Lamb, epsilon=0.1),
}


@dataclasses.dataclass(frozen=True)
class Drawn:
    habits: tuple = ()
    optimizer: str = "sgd"
    clipping: float | None = None
    accumulation: int = 2


def draw(seed):
    chance = random.Random(seed)
    habits = tuple(sorted(chance.sample(list(HABITS), chance.randint(2, 7))))
    return Drawn(habits, chance.choice(["sgd", *OPTIMIZERS]), chance.choice([None, None, 0.3]), chance.randint(1, 4))


def possible_habits(drawn, layout):
    habits = set(drawn.habits) - (NOT_IN_A_PIPELINE if "pipeline_stage" in layout["parallel"] else set())
    return habits & WITH_TRAIN_STEP if "train_step" in habits else habits


def make_model(habits):
    layers = {"branches": Branches(4)} if "branch" in habits else {}
    layers |= {"first": nn.Linear(4, 8), "bend": nn.Tanh(), "middle": nn.Linear(8, 8)}
    layers |= {"again": layers["middle"]} if "tied" in habits else {}
    model = nn.Sequential(*layers.items(), ("last", nn.Linear(8, 2)))
    if habits & {"thaw", "add_group"}:
        for parameter in model.first.parameters():
            parameter.stop_gradient = True
    if "bf16_weights" in habits:
        model.to(dtype="bfloat16")
    return model


def make_optimizer(habits, name, model):
    late = {id(parameter) for parameter in model.first.parameters()} if "add_group" in habits else set()
    parameters = [parameter for parameter in model.parameters() if id(parameter) not in late]
    if habits & {"groups", "add_group"}:
        weights, biases = ([parameter for parameter in parameters if parameter.ndim == ndim] for ndim in (2, 1))
        parameters = [{"params": weights}, {"params": biases, "learning_rate": 0.5}]
    rate = optimizers.lr.ExponentialDecay(0.03, 0.7) if "scheduler" in habits else 0.03
    optimizer = OPTIMIZERS[name](rate, parameters=parameters)
    return (optimizer, rate) if "scheduler" in habits else optimizer


def before_step(habits, step, model, optimizer):
    if step >= 2 and habits & {"thaw", "add_group"}:
        for parameter in model.first.parameters():
            parameter.stop_gradient = False
        if "add_group" in habits and len(optimizer._param_groups) == 2:
            # Paddle fails without these keys, and has defaults for them only in some optimizers.
            required = {key: optimizer._default_dict.get(key) for key in ("weight_decay", "grad_clip")}
            optimizer._add_param_group({"params": model.first.parameters(), "learning_rate": 2.0, **required})
    if "freeze" in habits:
        model.last.bias.stop_gradient = 1 <= step < 4
    if "clamp" in habits:
        weight = model.middle.weight
        weight.set_value(weight.astype("float32").clip(-0.25, 0.25).astype(weight.dtype))


def as_script(habits, optimizer):
    batches = [batch.copy() for batch in BATCHES]
    if "nan" in habits:
        batches[0][-1, -1] = np.nan
    loss_fn = weighted_loss if "weighted" in habits else mean_loss
    parts = partial(make_model, habits), partial(make_optimizer, habits, optimizer)
    return Script(*parts, loss_fn, partial(before_step, habits), batches)


def through_engine(script, habits, strategy, folder):
    engine, model = script.start(strategy)
    for step, batch in enumerate(script.batches):
        if step == 3 and "resume" in habits:
            engine.save(folder)
            engine, model = script.start(strategy, seed=9)
            script.before_step(2, model, engine.optimizer)
            engine.load(folder)
        share = pair(share_of(strategy, batch))
        if step == 2 and "evaluate" in habits:
            engine.evaluate([share] * (strategy.data_rank == 0))
        if "stray_backward" in habits:
            model(share[0]).sum().backward()
        script.before_step(step, model, engine.optimizer)
        if "own_loop" in habits:
            loss = script.loss_fn(model, *share)
            rows = len(share[0])
            engine.backward(loss if "weighted" in habits else (loss * rows, rows))
            engine.update()
        else:
            engine.step(*share)
    return script.difference(engine)


def through_train_step(script, habits, strategy):
    whole = stage = script.seeded_model(0)
    if strategy.plan.parallel.pipeline_stage > 1:
        stage = fleet.meta_parallel.PipelineLayer(list(whole), topology=fleet.get_hybrid_communicate_group().topology())
    own = [
        name for name, parameter in whole.named_parameters() if any(parameter is other for other in stage.parameters())
    ]
    model, optimizer = strategy.prepare(stage, script.make_optimizer(stage))
    for step, batch in enumerate(script.batches):
        share = pair(share_of(strategy, batch))
        if "stray_backward" in habits:
            whole(share[0]).sum().backward()
        script.before_step(step, whole, optimizer)
        strategy.train_step(model, optimizer, *share, nn.MSELoss())
    states = whole.state_dict(), *script.plain(strategy.plan.gradient_clipping)
    return weight_difference(*({name: state[name] for name in own} for state in states))


def measure(drawn, layout, folder, fault=None):
    habits = possible_habits(drawn, layout)
    script = as_script(habits, drawn.optimizer)
    config = {**layout, "batch": {"accumulation": drawn.accumulation}, "gradient_clipping": drawn.clipping}
    result = {"case": f"{dataclasses.replace(drawn, habits=sorted(habits))} in {layout['parallel']}"}
    with distcore.get_strategy("paddle", config) as strategy, mock.patch(fault) if fault else nullcontext():
        try:
            if "train_step" in habits:
                return result | {"difference": through_train_step(script, habits, strategy)}
            return result | {"difference": through_engine(script, habits, strategy, folder)}
        except Exception:
            return result | {"error": traceback.format_exc()}


#: Many habits at once, so that CI meets each of them in each layout, whatever the seeds draw.
CROWDS = [
    Drawn(("tied", "branch", "bf16_weights", "thaw", "clamp", "weighted", "stray_backward")),
    Drawn(("branch", "add_group", "groups", "freeze", "evaluate", "scheduler", "resume"), "adamw", 0.3),
    Drawn(("branch", "nan", "own_loop", "scheduler"), "momentum"),
    Drawn(tuple(WITH_TRAIN_STEP), "momentum", 0.3),
]
#: The function that is replaced by one that does nothing, to break each part on purpose.
FAULTS = {
    "loss scale": "distcore_paddle.collective.buckets.Bucket.scale",
    "gradient average": "distcore_paddle.collective.data_parallel.DataParallelGroups.sum_over_replicas",
    "resume": "distcore_paddle.collective.workarounds.optimizers.set_state",
}


def results(layouts, folder, seeds):
    """The seeds go to the layouts in turn. The faults are put into the first layout."""
    cases = {f"seed {seed}": (draw(seed), layouts[seed % len(layouts)]) for seed in seeds}
    for number, layout in enumerate(layouts):
        cases |= {f"crowd {index} {number}": (crowd, layout) for index, crowd in enumerate(CROWDS)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "step 1 was skipped")
        found = {name: measure(*case, folder / name) for name, case in cases.items()}
    if paddle.distributed.get_world_size() == 2:
        # The Engine's own check would stop some of them before the comparison.
        with mock.patch("distcore_paddle.collective.engine.PaddleBackend.checks_itself", False):
            for name, fault in FAULTS.items():
                found[f"broken {name}"] = measure(Drawn(("resume",), "momentum"), layouts[0], folder / name, fault)
    return found
