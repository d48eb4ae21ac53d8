"""The checks of a verification, and the runs that each of them takes.

Four runs settle it for most scripts: one process, the job's layout, and that layout stopped and then restarted.
More are started only to tell rounding, dropout and the script's own division of its data from a fault.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from distcore.errors import ConfigError
from distcore.findings import Finding
from distcore.rehearsal import files
from distcore.rehearsal.verification import causes
from distcore.rehearsal.verification.differences import FLOORS, Difference, Quantity, Tolerance, differences
from distcore.rehearsal.verification.runs import Runs
from distcore.rehearsal.verification.trace import Request, Trace

#: A stop signal takes a step to reach every rank, and the restarted job must have a step left.
FEWEST_STEPS = 3
#: About what each precision does to a weight when it rounds it; in fp32, what a long sum does.
_PERTURBATIONS = {"fp32": 2.0**-20, "fp16": 2.0**-12, "bf16": 2.0**-9}
#: A restart repeats the same passes, and can change only the order of sums in fp32.
_PERTURBATIONS_OF_A_RESTART = {"fp32": 2.0**-20, "fp16": 2.0**-17, "bf16": 2.0**-16}
#: How far the losses of two like runs may drift in a few steps, where a device adds in no fixed order.
_DRIFT = 1e-3


@dataclass(frozen=True)
class Agreement:
    """A check that has passed."""

    name: str
    summary: str
    #: For each quantity, the difference that came closest to its tolerance, and that tolerance.
    closest: dict[Quantity, tuple[float, float]]


@dataclass
class Report:
    agreements: list[Agreement] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    #: The run in one process, once it has succeeded.
    reference: Trace | None = None


def verify(runs: Runs, command: Sequence[str], steps: int) -> Report:
    """Check a script on this machine. Problems are returned, never raised."""
    report = Report(findings=[*runs.plan.warnings, *files.gaps()])
    request = Request(command=command, scratch=str(runs.scratch), world_size=runs.plan.world_size, steps=steps)
    try:
        _Verification(runs, request, report).check()
    except ConfigError as error:
        report.findings += error.findings
    return report


class _Verification:
    """Each method raises ConfigError for a fault that makes the later checks meaningless."""

    def __init__(self, runs: Runs, request: Request, report: Report) -> None:
        self._runs = runs
        self._request = request
        self._report = report
        self._ranks = f"on {request.world_size} rank{'s' if request.world_size > 1 else ''}"
        self._repeated: Trace | None = None

    def check(self) -> None:
        reference = self._run_reference()
        self._report.reference = reference
        self._runs.preload(reference.backend)
        layout = self._runs.run(self._request)
        other_steps = causes.other_steps(reference, layout, self._ranks, "layout-differs")
        if layout.failures or other_steps:
            self._repeat(reference)  # ranks fall out if the script does not repeat itself, which is then the cause
        _require_success(layout, self._ranks)
        if other_steps:
            raise ConfigError(other_steps)
        if len(layout.steps) < FEWEST_STEPS:
            self._compare_layouts(reference, layout)
            message = f"the script ends after {len(layout.steps)} step(s), too few to check a stop and a restart"
            raise ConfigError(Finding.error("no-steps", "", message, f"give it data for {self._request.steps} steps"))
        request, stopped = self._run_stopped(layout)
        self._compare_layouts(reference, layout)
        self._compare_restart(request, reference, layout, stopped)

    def _run_reference(self) -> Trace:
        """Run one process, from the job's beginning even if the user has a checkpoint of it."""
        request = replace(self._request, is_one_process=True)
        trace = self._runs.run_afresh(replace(request, ends_if_resumed=True))
        if trace.resumed:
            needed = [Path.cwd(), Path(os.path.abspath(request.command[0]))]
            hidden = [path for path in trace.resumed if not any(other.is_relative_to(path) for other in needed)]
            trace = self._runs.run_afresh(replace(request, hidden=hidden))
            if trace.failures:  # the script cannot do without it, as when it tunes a trained model
                trace = self._runs.run_afresh(request)
            else:
                self._request = replace(self._request, hidden=hidden)
        _require_success(trace, "in one process")
        if not trace.steps:
            message = "the script ended without a step on an Engine, and only an Engine's steps can be verified"
            hint = "train with strategy.engine(...), and pass the arguments with which the job starts afresh"
            raise ConfigError(Finding.error("no-steps", "", message, hint))
        return trace

    def _run(self, request: Request, how: str) -> Trace:
        return _require_success(self._runs.run(request), how)

    def _repeat(self, reference: Trace) -> Trace:
        """The reference again, in a fork like every later run."""
        if self._repeated is None:
            self._repeated = self._run(replace(self._request, is_one_process=True), "in one process")
            self._require_repeatable(reference, self._repeated)
        return self._repeated

    def _require_repeatable(self, first: Trace, second: Trace) -> None:
        finding = _unrepeatable(first, second)
        if finding:
            raise ConfigError(finding)

    def _run_stopped(self, layout: Trace) -> tuple[Request, Trace]:
        """Stop the job halfway. Its first steps also show whether the script repeats itself."""
        keys = list(layout.steps)
        request = replace(self._request, signal_after=keys[len(keys) // 2 - 1], last_step=keys[-1])
        as_launched = replace(request, files=self._runs.new_name(), has_seed_per_rank=True)
        stopped = self._runs.run(as_launched)
        finding = next(iter(stopped.failures), None) or _unrepeatable(layout, stopped)
        if finding is None:
            return as_launched, stopped
        has_other_samples = any(
            step.samples != layout.steps[key].samples for key, step in stopped.steps.items() if key in layout.steps
        )
        is_in_data = bool(stopped.failures) or has_other_samples

        # The other runs had one seed on all ranks. If that cures it, the script draws on an unseeded generator.
        request = replace(request, files=self._runs.new_name())
        stopped = self._run(request, f"{self._ranks}, with a stop signal")
        self._require_repeatable(layout, stopped)
        self._report.findings.append(causes.unseeded(finding, is_in_data, layout.is_reseeded))
        return request, stopped

    def _rounding(self, reference: Trace, size: float) -> list[Difference]:
        """What becomes of a change to the first weights that is as small as rounding."""
        repeated = self._repeat(reference)
        perturbed = self._run(replace(self._request, is_one_process=True, perturbation=size), "in one process")
        return list(differences(repeated, perturbed, with_buffers=True))

    def _compare_layouts(self, reference: Trace, layout: Trace) -> None:
        tolerance = Tolerance(FLOORS[reference.precision])
        found = list(differences(reference, layout))
        if _may_come_from_division(tolerance.first_beyond(found), layout):
            reference = self._replay(reference)
            found = list(differences(reference, layout))
        if tolerance.first_beyond(found):
            tolerance = replace(tolerance, rounding=self._rounding(reference, _PERTURBATIONS[reference.precision]))
        difference = tolerance.first_beyond(found)
        without_dropout = None
        if difference and difference.quantity not in ("first weights", "samples", "learning rate"):
            without_dropout = self._differences_without_dropout(reference)
        found = without_dropout or found

        difference = tolerance.first_beyond(found)
        if difference:
            limit = tolerance.limit(difference)
            self._report.findings.append(causes.between_layouts(difference, limit, reference, self._ranks))
            return
        summary = f"{len(layout.steps)} steps {self._ranks} agree with one process"
        if self._request.batches:
            summary += " that is given their batches"
        if without_dropout:
            summary += ", without dropout"
        if self._request.world_size == 1:
            summary += "; pass -n 2 to check a layout"
        if without_dropout:
            message = f"dropout {self._ranks} draws other masks than in one process, so they are compared without it"
            self._report.findings.append(Finding.warning("without-dropout", "", message))
        self._report.agreements.append(Agreement("layout", summary, _closest(found, tolerance)))

    def _replay(self, reference: Trace) -> Trace:
        """From now on, one process trains on the ranks' micro-batches. Return its run."""
        self._repeat(reference)
        folder = self._runs.scratch / self._runs.new_name()
        folder.mkdir()
        self._request = replace(self._request, batches=str(folder))
        self._run(self._request, self._ranks)
        self._repeated = self._run(replace(self._request, is_one_process=True), "in one process")
        return self._repeated

    def _differences_without_dropout(self, reference: Trace) -> list[Difference] | None:
        """None if the script has no dropout."""
        request = replace(self._request, has_dropout=False)
        plain = self._run(replace(request, is_one_process=True), "in one process, without dropout")
        if not _unrepeatable(self._repeat(reference), plain):
            return None
        return list(differences(plain, self._run(request, f"{self._ranks}, without dropout")))

    def _compare_restart(self, request: Request, reference: Trace, layout: Trace, stopped: Trace) -> None:
        signalled = request.signal_after
        assert signalled is not None
        if not stopped.saved:
            raise ConfigError(causes.never_saves(signalled, stopped))
        last_step = request.last_step if layout.stopped_at else None
        restarted = self._run(
            replace(request, signal_after=None, last_step=last_step, is_restart=True), "once restarted"
        )
        first_step = next(iter(restarted.steps), None)
        if first_step == next(iter(layout.steps)):
            raise ConfigError(causes.never_resumes(first_step, stopped))
        whole = replace(restarted, steps=stopped.steps | restarted.steps)
        finding = causes.other_steps(layout, whole, f"once restarted after {signalled}", "resume-differs")
        if finding:
            raise ConfigError(finding)
        if first_step is None:
            raise ConfigError(Finding.error("resume-differs", "", "once restarted, the script took no step"))

        tolerance = Tolerance(FLOORS["fp32"])
        found = list(differences(layout, whole, with_buffers=True))
        if tolerance.first_beyond(found):
            rounding = self._rounding(reference, _PERTURBATIONS_OF_A_RESTART[reference.precision])
            tolerance = replace(tolerance, rounding=rounding)
        difference = tolerance.first_beyond(found)
        if difference:
            raise ConfigError(causes.after_restart(difference, tolerance.limit(difference), first_step))
        summary = f"a stop signal after {signalled} and a restart at {first_step} change nothing"
        self._report.agreements.append(Agreement("restart", summary, _closest(found, tolerance)))
        if stopped.stopped_at:
            message = "the script does not end on a stop signal, so a preemption loses the steps since its last save"
            hint = "save and leave the loop once strategy.should_stop() is true"
            self._report.findings.append(Finding.warning("ignores-stop", "", message, hint))


def _may_come_from_division(difference: Difference | None, layout: Trace) -> bool:
    """Each rank's stream has samples of its own. A script's loader should change only how they are grouped."""
    if difference is None or difference.quantity in ("first weights", "learning rate"):
        return False
    return "stream" in layout.sources or ("script" in layout.sources and difference.quantity != "samples")


def _require_success(trace: Trace, how: str) -> Trace:
    if trace.failures:
        raise ConfigError(replace(finding, message=f"{how}: {finding.message}") for finding in trace.failures)
    return trace


def _unrepeatable(first: Trace, second: Trace) -> Finding | None:
    """What no order of adding can explain. Gradients and weights are left out, since they feel that order the most."""
    floors = FLOORS[first.precision]
    for difference in differences(first, second):
        if difference.quantity not in ("first weights", "samples", "loss"):
            continue
        limit = floors[difference.quantity]
        if difference.quantity == "loss":
            is_first = difference.step == next(iter(first.steps))
            limit = FLOORS["fp32"]["loss"] if is_first else max(limit, _DRIFT)
        if difference.size > limit:
            return causes.between_runs(difference, limit)
    return None


def _closest(found: Sequence[Difference], tolerance: Tolerance) -> dict[Quantity, tuple[float, float]]:
    closest: dict[Quantity, tuple[float, float]] = {}
    for difference in sorted(found, key=lambda difference: difference.size / tolerance.limit(difference)):
        closest[difference.quantity] = (difference.size, tolerance.limit(difference))
    return {quantity: closest[quantity] for quantity in ("loss", "gradient norm", "weights") if quantity in closest}
