"""Train drawn scripts in drawn layouts, and measure each against one plain process.

argv has the results' folder, the first seed and the number of seeds.
"""

import dataclasses
import importlib.util
import os
import random
import sys
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import habits
import random_habits
import torch
import toy

import distcore
from distcore.training.losses import Losses
from distcore_torch.checkpoint import optimizers

RANKS = int(os.environ.get("WORLD_SIZE", 1))
TENSOR = {"model_parallel": 2}
PIPELINE = {"pipeline_stage": 2}
CONTEXT = {"context_parallel": 2}
EXPERTS = {"expert_parallel": 2}
STAGES = [{"zero_stage": stage} for stage in range(4)]
LAYOUTS = {
    1: [STAGES[0], STAGES[3]],
    2: [*STAGES, TENSOR, PIPELINE, {**CONTEXT, **STAGES[3]}, EXPERTS],
    4: [
        *STAGES,
        *({**stage, "shard_size": 2} for stage in STAGES[1:]),
        *({**stage, **split} for stage in STAGES for split in (TENSOR, PIPELINE, CONTEXT, EXPERTS)),
        {**CONTEXT, **EXPERTS, **STAGES[3]},
        {**TENSOR, **PIPELINE},
    ],
}[RANKS]
if importlib.util.find_spec("transformers.distributed.expert_parallel") is None:  # as in the oldest supported release
    LAYOUTS = [layout for layout in LAYOUTS if "expert_parallel" not in layout]
#: Context ranks draw their own dropout masks, and the scripts with random habits have no experts.
REPEAT_DROPOUT = [layout for layout in LAYOUTS if layout.keys().isdisjoint(CONTEXT | EXPERTS)]
#: A pipeline's model cannot be called directly, and its schedule runs the backward pass.
NOT_IN_A_PIPELINE = ("own_loop", "peek", "stray_backward")


def impossible_in(parallel):
    if torch.__version__ < "2.13" and parallel.get("zero_stage", 0) > 1:  # it refuses ranks that use other parameters
        return ("branch", *impossible_in({**parallel, "zero_stage": 0}))
    return NOT_IN_A_PIPELINE if "pipeline_stage" in parallel else ()


def compare(name, script, parallel, fault=nullcontext):
    if "expert_parallel" in parallel:
        script = dataclasses.replace(script, habits=(*script.habits, "experts"))
    with distcore.get_strategy("torch", {**script.config, "parallel": parallel}) as strategy, fault():
        try:
            found = habits.difference(script, strategy, Path(sys.argv[1], name))
        except Exception as error:
            raise RuntimeError(f"{script} in {parallel}") from error
    return {**found, "case": f"{script} in {parallel}"}


def drawn(seed):
    parallel = LAYOUTS[seed % len(LAYOUTS)]
    script = habits.draw(seed, without=impossible_in(parallel))
    if "pipeline_stage" in parallel:
        parallel = {**parallel, "micro_batch_num": random.Random(seed).choice([2, 4])}
    return compare(str(seed), script, parallel)


def crowded(number, chosen, **fields):
    """Many habits at once, so that CI meets each of them in each layout whatever the seeds draw."""
    parallel = LAYOUTS[number]
    chosen = tuple(habit for habit in chosen if habit not in impossible_in(parallel))
    return compare(f"{number}-{chosen[0]}", habits.Script(habits=chosen, **fields), parallel)


def with_random_habits(name, script, parallel):
    with distcore.get_strategy("torch", {**random_habits.CONFIG, "parallel": parallel}) as strategy:
        weights = random_habits.difference(script, strategy, Path(sys.argv[1], name))
    return {"weights": weights, "losses": 0.0, "case": f"{script} in {parallel}"}


def wrong_loss_scale():
    return mock.patch.object(Losses, "multiplier", property(lambda losses: 1 / losses.expected))


@contextmanager
def no_gradient_average():
    with (
        mock.patch("distcore_torch.guards.ddp.Replicated.averaging", lambda ddp, is_last: ddp.forward.no_sync()),
        mock.patch("distcore_torch.TorchBackend.checks_itself", False),  # it would stop the job before the comparison
    ):
        yield


@contextmanager
def forgetful_resume():
    with mock.patch.object(optimizers.Restoration, "apply"):
        yield


CROWDS = {
    "sgd": partial(
        crowded,
        chosen=(
            "tied",
            "branch",
            "head_gain",
            "bf16_weights",
            "thaw",
            "clamp",
            "peek",
            "stray_backward",
            "short_batch",
        ),
    ),
    "adamw": partial(
        crowded,
        chosen=("unused", "branch", "compiled", "factory", "add_group", "freeze", "evaluate", "recompute", "resume"),
        optimizer="adamw",
        clipping=0.3,
    ),
    "fused": partial(crowded, chosen=("nan", "scheduler", "own_loop", "branch"), optimizer="fused_adamw", clipping=0.3),
}
first, count = map(int, sys.argv[2:4])
cases = {f"seed {seed}": partial(drawn, seed) for seed in range(first, first + count)}
if not torch.cuda.is_available():  # the plain process draws its numbers on the CPU
    for seed in range(first, first + count):
        script = random_habits.draw(seed)
        parallel = REPEAT_DROPOUT[seed % len(REPEAT_DROPOUT)]
        cases[f"random {seed}"] = partial(with_random_habits, f"random-{seed}", script, parallel)
    cases["all random habits"] = partial(with_random_habits, "random", random_habits.Script(), STAGES[3])
if RANKS == 2:
    cases |= {
        f"{name} {number}": partial(crowd, number) for name, crowd in CROWDS.items() for number in range(len(LAYOUTS))
    }
    script = habits.Script(habits=("resume",), optimizer="momentum")
    for fault in (wrong_loss_scale, no_gradient_average, forgetful_resume):
        cases[f"broken: {fault.__name__}"] = partial(compare, fault.__name__, script, {}, fault)
warnings.filterwarnings("ignore", "step 2 was skipped")
torch.backends.cuda.matmul.allow_tf32 = False
toy.report(cases)
