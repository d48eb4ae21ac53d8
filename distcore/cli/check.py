"""distcore check"""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import click

from distcore.api import examine
from distcore.cli.picture import picture
from distcore.cli.shared import (
    config_flags,
    config_from_flags,
    echo,
    json_flag,
    print_findings,
    print_json,
    print_table,
)
from distcore.cluster.builtin import Local
from distcore.errors import ConfigError
from distcore.findings import Finding, errors_in
from distcore.plan.resolved import Plan
from distcore.resolve.presets import BACKEND_SETTINGS


@dataclass
class _Result:
    """The outcome of checking one config."""

    file: str | None
    backend: str | None
    plan: Plan | None
    native: object
    findings: list[Finding]
    ok: bool
    #: Why ``strategy.engine`` would refuse the plan, which a loop of the script's own can apply.
    engine_limits: Sequence[Finding] = ()

    def to_json(self) -> dict[str, object]:
        plan = self.plan
        return {
            "ok": self.ok,
            "file": self.file,
            "backend": self.backend,
            **{name: plan and getattr(plan, name) for name in ("strategy", "world_size", "world_source")},
            **{name: plan and getattr(plan, name)._values() for name in ("parallel", "batch", "resources")},
            **{name: plan and getattr(plan, name) for name in BACKEND_SETTINGS},
            "native": self.native,
            "findings": [asdict(finding) for finding in self.findings],
        }


@click.command("check")
@config_flags
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--ignore", metavar="CODE", multiple=True, help="Leave out the findings with this code.")
@click.option("--engine", "for_engine", is_flag=True, help="Fail on a layout that strategy.engine() would refuse.")
@json_flag
@click.argument("files", nargs=-1, metavar="[FILE]...")
def command(
    files: Sequence[str], strict: bool, ignore: Sequence[str], for_engine: bool, as_json: bool, **flags: Any
) -> None:
    """Show each file's plan and every finding. It needs no framework, and does not look at this machine."""
    ignored = {code for group in ignore for code in group.split(",")}
    with contextlib.redirect_stdout(sys.stderr):  # a plugin that prints must not spoil the JSON
        results = [_check_file(file, flags, strict, ignored, for_engine) for file in files or (None,)]
    ok = all(result.ok for result in results)
    if as_json:
        reports = [result.to_json() for result in results]
        print_json(reports[0] if len(reports) == 1 else {"ok": ok, "results": reports})
    else:
        _report(results)
    sys.exit(0 if ok else 1)


def _check_file(file: str | None, flags: dict[str, Any], strict: bool, ignored: set[str], for_engine: bool) -> _Result:
    try:
        result = examine([] if file is None else [file], config_from_flags(flags))
    except ConfigError as error:
        return _Result(file, None, None, None, error.findings, ok=False)
    backend = result.backend
    plan = result.plan
    native = None
    engine_limits: list[Finding] = []
    if backend and plan and not errors_in(result.findings):
        with result.guarding(f"the backend {backend.name!r}"):
            native = backend(plan, Local.detect({})).describe()
            engine_limits = list(backend.engine_limits(plan))
    if for_engine:
        result.findings += engine_limits
    findings = [finding for finding in result.findings if finding.code not in ignored]
    findings.sort(key=lambda finding: (finding.severity != "error", finding.line or 0))
    ok = not (findings if strict else errors_in(findings))
    file = next((finding.file for finding in findings if finding.code == "unreadable-file"), file)  # may be masked
    return _Result(file, result.config.backend, plan, native, findings, ok, engine_limits)


def _report(results: list[_Result]) -> None:
    if len(results) > 1:
        print_table(("ok" if result.ok else "FAILED", result.file, _headline(result.plan)) for result in results)
        echo("")
    elif results[0].plan:
        plan = results[0].plan
        limits = [("engine", f"{limit.message}; {limit.hint}") for limit in results[0].engine_limits]
        print_table([*_summary_rows(plan), *limits])
        if results[0].native is not None:
            echo("native     " + json.dumps(results[0].native, indent=2, default=str).replace("\n", "\n" + " " * 11))
        echo("".join(f"\n{line}" for line in picture(plan)) + "\n")
    findings = [finding for result in results for finding in result.findings]
    print_findings(findings, err=False)
    errors = len(errors_in(findings))
    failed = len([result for result in results if not result.ok])
    files = f"{len(results) - failed} of {len(results)} files passed, " if len(results) > 1 else ""
    word = click.style("failed" if failed else "ok", fg="red" if failed else "green", bold=True)
    echo(f"{word}: {files}{errors} error(s), {len(findings) - errors} warning(s)")


def _headline(plan: Plan | None) -> str:
    if plan is None:
        return ""
    backend = " ".join(filter(None, (plan.backend, plan.strategy))) or "no backend"
    return f"{backend}, {plan.world_size} rank(s)"


def _summary_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    def listed(values: dict[str, object]) -> str:
        return ", ".join(f"{name} {'unknown' if value is None else value}" for name, value in values.items())

    resources = plan.resources
    parallel = plan.parallel
    source = "the smallest that fits" if plan.world_source == "smallest" else f"from the {plan.world_source}"
    chosen = {name: value for name, value in parallel._values().items() if value != parallel._keys[name].default}
    yield "backend", (plan.backend or "none named") + (f" ({plan.strategy})" if plan.strategy else "")
    yield "world", f"{plan.world_size} rank(s), {source}: {resources.nodes} node(s) x {resources.procs_per_node}"
    yield "parallel", listed({name: value for name, value in chosen.items() if (name, value) != ("shard_size", 1)})
    yield "batch", listed(plan.batch._values())
    yield "precision", plan.precision
    yield "clipping", str(plan.gradient_clipping or "none")
    if plan.collective_timeout:
        yield "timeout", f"{plan.collective_timeout:g} s for each collective"
