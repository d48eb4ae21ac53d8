"""From every rank's report, work out which ranks the others wait for, and describe that in one screen of text."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from distcore.launch.health.probe import RankReport

_MAX_GROUPS = 3
_MAX_RANGES = 8
_MAX_HOSTS = 3
_STATES = {
    "blocked": "stuck in native code that holds the GIL",
    "stopped": "stopped by a signal such as SIGSTOP",
    "traced": "stopped by a debugger",
    "exited": "has exited",
    "unknown": "has not joined the job",
    "unreachable": "its launcher does not answer",
}


def find_culprits(reports: Sequence[RankReport]) -> list[RankReport]:
    """Return the ranks that the others wait for, or none if the reports do not single any out."""
    frozen = [report for report in reports if report.state in ("stopped", "unreachable")]
    if frozen:
        return frozen if len(frozen) < len(reports) else []
    candidates = [report for report in reports if report.state != "exited"]
    if all(report.collective for report in candidates):
        if len(candidates) < len(reports):
            return [report for report in reports if report.state == "exited"]
        return _outside_the_majority(candidates)
    total = len(reports)
    candidates = _prefer(candidates, lambda report: not report.collective)
    if len(candidates) == total:  # the backend may have no record of its collectives
        candidates = _prefer(candidates, lambda report: not report.is_in_framework)
    if len(candidates) == total:
        fewest = min(report.reports for report in candidates)
        candidates = _prefer(candidates, lambda report: report.reports == fewest)
    if len(candidates) == total:
        return _outside_the_majority(candidates)
    return _prefer(candidates, lambda report: not report.is_in_framework)


def _prefer(reports: list[RankReport], condition: Callable[[RankReport], bool]) -> list[RankReport]:
    return list(filter(condition, reports)) or reports


def _outside_the_majority(reports: Sequence[RankReport]) -> list[RankReport]:
    largest, *others = _group(reports, lambda report: tuple(report.stack))
    return list(itertools.chain(*others)) if len(largest) > len(reports) / 2 else []


def find_deadlocked_handler(reports: Sequence[RankReport]) -> RankReport | None:
    """Find a rank that raised and then, as in ``finally: engine.save()``, entered a collective on its own."""
    others = [report for report in reports if not report.exception]
    if not others or not all(report.collective for report in reports):
        return None
    places = {(report.collective, *report.stack[-2:]) for report in others}
    return next(
        (report for report in reports if report.exception and (report.collective, *report.stack[-2:]) not in places),
        None,
    )


def describe(reports: Sequence[RankReport], culprits: Sequence[RankReport]) -> str:
    """Return a verdict and the stacks. Ranks with identical stacks are grouped, and the culprits come first."""
    blamed = {report.name for report in culprits}
    groups = _group(
        reports, lambda report: (report.name in blamed, report.state, bool(report.collective), *report.stack)
    )
    groups.sort(key=lambda group: group[0].name not in blamed)
    lines = [_verdict(reports, culprits, len(groups))]
    for group in groups[:_MAX_GROUPS]:
        lines.append(f"  {name_ranks(group)} on {name_hosts(group)}: {_describe_state(group[0])}")
        lines += [f"    {line}" for line in group[0].stack]
        lines += [f"    while handling {line}" for line in group[0].exception.splitlines()[-1:]]
    rest = list(itertools.chain(*groups[_MAX_GROUPS:]))
    if rest:
        lines.append(f"  {name_ranks(rest)}: in {len(groups) - _MAX_GROUPS} other place(s)")
    return "\n".join(lines)


def _verdict(reports: Sequence[RankReport], culprits: Sequence[RankReport], places: int) -> str:
    are_all_waiting = all(report.collective for report in reports)
    if culprits:
        mismatch = "the ranks are in different collectives, and " if are_all_waiting else ""
        return f"{mismatch}the other ranks wait for {name_ranks(culprits)} on {name_hosts(culprits)}"
    if len(reports) == 1:
        return f"{name_ranks(reports)} on {name_hosts(reports)} is stuck"
    if are_all_waiting and places > 1:
        return "the ranks are in different collectives, and wait for each other"
    if are_all_waiting:
        return "every rank is in the same collective, so the network or a device may have failed"
    return "every rank is stuck at the same place" if places == 1 else "no rank is seen to wait for another"


def _describe_state(report: RankReport) -> str:
    facts = [f"after step {report.step}"] if report.step >= 0 else []
    if report.state in _STATES and not (report.state == "blocked" and report.collective):
        facts.append(_STATES[report.state])
    elif report.collective:
        facts.append(f"waiting in {report.collective}")
    else:
        facts.append("running, in no collective" if report.is_running else "in no collective")
    return ", ".join(facts)


def _group(reports: Iterable[RankReport], key: Callable[[RankReport], object]) -> list[list[RankReport]]:
    """The largest group comes first."""
    groups = defaultdict(list)
    for report in reports:
        groups[key(report)].append(report)
    return sorted(groups.values(), key=len, reverse=True)


def name_ranks(reports: Sequence[RankReport]) -> str:
    """Return text such as ``rank 3`` or ``ranks 0-2, 4-999``."""
    numbers = sorted(int(report.name.removeprefix("rank ")) for report in reports)
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MAX_RANGES]]
    more = f" and {sum(map(len, runs[_MAX_RANGES:]))} more" if runs[_MAX_RANGES:] else ""
    noun = "ranks" if len(numbers) > 1 else "rank"
    return f"{noun} {', '.join(shown)}{more}"


def name_hosts(reports: Sequence[RankReport]) -> str:
    hosts = sorted({report.host for report in reports})
    return ", ".join(hosts) if len(hosts) <= _MAX_HOSTS else f"{len(hosts)} hosts"
