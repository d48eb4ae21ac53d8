"""Say what a difference between two runs most likely means."""

from __future__ import annotations

import math
from dataclasses import replace

from distcore.findings import Finding
from distcore.rehearsal.verification.differences import Difference
from distcore.rehearsal.verification.trace import StepKey, Trace

_CHECKPOINTS = "engine.train(..., checkpoints=FOLDER)"


def between_runs(difference: Difference, limit: float) -> Finding:
    """The same script was run twice in the same way."""
    message = _describe(difference, limit, "in one run", "in another just like it")
    sources = "the clock, os.urandom, a generator with no seed such as default_rng(), or the order of a set"
    if difference.quantity == "samples":
        message += ": the data differs between runs"
    else:
        message += ": the data, the model or the loss differs between runs"
    hint = f"look for {sources}; the ranks and a restarted job would each get their own"
    return Finding.error("not-repeatable", "", message, hint)


def unseeded(symptom: Finding, is_in_data: bool, is_reseeded: bool) -> Finding:
    """``symptom`` appears only where the ranks' generators start differently, as they do in a job."""
    if is_in_data:
        cause = "the data differs between runs and between ranks, since it comes from a generator that has no seed"
        hint = "set a seed before making, shuffling or splitting the data"
        return replace(symptom, code="not-repeatable", message=f"{cause}: {symptom.message}", hint=hint)
    if is_reseeded:  # the step's own noise is then the same in both runs
        cause = "the loss reads something that each rank has drawn for itself with no seed, such as a second model"
        hint = "set a seed before making it, or give it to strategy.engine(), which copies the main rank's weights"
        return replace(symptom, code="not-repeatable", message=f"{cause}: {symptom.message}", hint=hint)
    message = "the script draws on a generator that it never seeds, outside the Engine's step, so no two jobs are alike"
    return Finding.warning("unseeded", "", message, "set a seed, unless the draws are only noise, such as dropout's")


def between_layouts(difference: Difference, limit: float, reference: Trace, ranks: str) -> Finding:
    message = _describe(difference, limit, "in one process", ranks)
    is_first = difference.step == next(iter(reference.steps))
    if difference.quantity == "first weights":
        cause = "the model does not start the same"
        hint = "draw the first weights from the framework's global generator, or from a fixed seed"
    elif difference.quantity == "samples":
        cause = "the data depends on the rank or on the number of ranks"
        hint = "give every rank the same whole dataset, set batch.global_size, and let the Engine divide it"
    elif difference.quantity == "learning rate":
        cause = "the learning rate or its schedule depends on the number of ranks"
        hint = "compute them from plan.batch.global_size and plan.batch.steps_for(), which no layout changes"
    elif difference.quantity == "loss" and is_first:
        cause = "with the same weights, the loss depends on the rank or on the number of ranks"
        hint = (
            "look in the loss and the model for the rank, the world size, a collective or a generator of the script's "
            "own; where the script calls backward() itself, also for batch normalisation or noise, which step() repeats"
        )
    elif difference.quantity == "gradient norm" and is_first:
        cause = "the loss agrees, so its gradient depends on the layout"
        hint = "look for a hook, a collective or a detach() that changes gradients"
    else:
        cause = (
            "the runs agreed until then, so an update or some state of the script's depends on the rank or the layout"
        )
        hint = (
            "look for a setting of the optimizer that is computed from the world size, an optimizer that needs "
            "whole tensors, an edit of the weights, or a statistic that each rank keeps for itself"
        )
    return Finding.error("layout-differs", "", f"{message}: {cause}", hint)


def after_restart(difference: Difference, limit: float, first_step: StepKey) -> Finding:
    message = _describe(difference, limit, "without a stop", f"with a restart at {first_step}")
    if difference.quantity == "samples":
        cause = "the position in the data is not in the checkpoint"
        hint = "read the data through engine.train() or engine.batches(), and save after the step, not before it"
    elif difference.quantity == "learning rate":
        cause = "the state of its schedule is not in the checkpoint"
        hint = "return the scheduler from make_optimizer, or compute the rate from engine.steps"
    elif difference.step == first_step and difference.quantity != "weights":
        cause = "some state that the loss reads is not in the checkpoint"
        hint = "look for a counter, an average or a generator; save it as extra=, or register it as a buffer"
    else:
        cause = "some state that an update reads is not in the checkpoint"
        hint = "return every optimizer and scheduler from make_optimizer, and save other state as extra="
    return Finding.error("resume-differs", "", f"{message}: {cause}", hint)


def other_steps(expected: Trace, found: Trace, how: str, code: str) -> Finding | None:
    """Two runs that should have taken the same steps."""
    missing = [key for key in expected.steps if key not in found.steps]
    extra = [key for key in found.steps if key not in expected.steps]
    hint = "let the Engine count the steps and the epochs: use engine.steps, or engine.train()"
    if missing:
        return Finding.error(code, "", f"{how}, the script never took {missing[0]}, as it otherwise does", hint)
    if extra:
        return Finding.error(code, "", f"{how}, the script took {extra[0]}, as it otherwise does not", hint)
    return None


def never_saves(signalled: StepKey, stopped: Trace) -> Finding:
    last = list(stopped.steps)[-1]
    ending = f"it trained on to {last} without a save" if stopped.stopped_at else "it ended without a save"
    message = f"the script never saves: after a stop signal at {signalled}, {ending}, so a preemption loses its work"
    hint = (
        f"use {_CHECKPOINTS}, or call engine.save() once strategy.should_stop() is true; "
        "if it asks only every few steps, raise --steps"
    )
    return Finding.error("never-saves", "", message, hint)


def never_resumes(first_step: StepKey, stopped: Trace) -> Finding:
    message = f"the script never resumes: it saved to {stopped.saved[-1]}, but once restarted it began at {first_step}"
    hint = f"use {_CHECKPOINTS}, or call engine.load(FOLDER, missing_ok=True), with a name that is the same in each run"
    return Finding.error("never-resumes", "", message, hint)


def _describe(difference: Difference, limit: float, first: str, second: str) -> str:
    if difference.quantity == "samples":
        return f"at {difference.step}, the samples {first} are not those {second}"
    size = f"{difference.size:.1e}" if math.isfinite(difference.size) else "all"
    if difference.values is not None:
        own, other = difference.values
        digits = 7 if difference.size > 1e-6 else 15
        values = f"{own:.{digits}g} {first} and {other:.{digits}g} {second}"
        return f"at {difference.step}, the {difference.quantity} is {values} (the tolerance is {limit:.1e} of it)"
    when = "before" if difference.quantity == "first weights" else "after"
    scale = "size" if difference.quantity == "first weights" else "change"
    return (
        f"{when} {difference.step}, {difference.weight} {first} and {second} differ by {size} of its {scale} "
        f"(the tolerance is {limit:.1e})"
    )
