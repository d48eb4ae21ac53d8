"""distcore submit"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import click

from distcore.api import examine
from distcore.cli.run import job_arguments, launcher_flags, script_from
from distcore.cli.shared import config_flags, config_from_flags, devices_wanted, print_findings, print_table
from distcore.config.job import Config
from distcore.config.secret import secrets_in
from distcore.errors import ConfigError, PluginError
from distcore.findings import Finding
from distcore.interfaces.first_party import first_party, not_found_hint
from distcore.interfaces.registry import get_registry
from distcore.interfaces.target import Job
from distcore.plan.resolved import Plan
from distcore.resolve.read import job_config

_PASSED_ON = ("grace", "join_timeout", "max_restarts", "no_prefix", "log_dir", "preload", "no_python", "module")


@click.command("submit", context_settings={"allow_interspersed_args": False})
@click.option("--to", "name_of_target", required=True, metavar="TARGET", help="The cluster's plugin.")
@click.option("--name", metavar="NAME", help="The job's name; default: the script's.")
@click.option("--dry-run", is_flag=True, help="Print what would be sent, and send nothing.")
@click.option("--wait", is_flag=True, help="Follow the job, and exit with its code.")
@config_flags
@launcher_flags
@job_arguments
def command(name_of_target: str, dry_run: bool, wait: bool, **flags: Any) -> None:
    """Check the config, then send the job to a cluster. No code is shipped: SCRIPT is a path on the nodes."""
    plugins = get_registry()
    if (target_class := plugins.find("targets", name_of_target)) is None:
        raise PluginError(
            f"there is no target {name_of_target!r}; {not_found_hint(plugins, 'targets', name_of_target)}"
        )
    result = examine(flags["files"] or job_config(), config_from_flags(flags), target=name_of_target)
    # Only the nodes read the config, and they need neither the targets' sections nor their plugins.
    left_out = {cls.name for cls in plugins.classes("targets")}
    left_out |= {name for name, facts in first_party().items() if facts["kind"] == "cluster"}
    if result.plan is not None:
        result.findings += _unfit_to_send(result.plan, flags, name_of_target)
    plan = result.require_plan()
    print_findings(plan.warnings)
    target = target_class(plan.sections[name_of_target])
    rendered = target.render(_job(plan, flags, left_out - {plan.backend}))
    print_findings(rendered.warnings)
    if dry_run:
        click.echo(rendered.text.encode(errors="surrogateescape"), nl=not rendered.text.endswith("\n"))
        return
    job_id = target.submit(rendered)
    click.echo(f"submitted {job_id}")
    print_table(target.commands(job_id).items(), indent=2)
    if wait:
        sys.exit(target.wait(job_id))


def _unfit_to_send(plan: Plan, flags: dict[str, Any], target: str) -> Iterator[Finding]:
    for name, options in plan.sections.items():
        for key in [key for key, secret in secrets_in(name, options) if not secret.is_reference]:
            message = "a secret that is written into a job can be read by whoever can see the job"
            yield Finding.error("literal-secret", key, message, "write ${env:NAME}, and set NAME where the ranks run")
    if flags["max_restarts"] and (plan.resources.nodes or 1) > 1:
        message = "--max-restarts is for one node"
        yield Finding.error("invalid-flag", "resources.nodes", message, f"across nodes, let {target} retry the job")


def _job(plan: Plan, flags: dict[str, Any], left_out: set[str]) -> Job:
    script, devices = script_from(flags), devices_wanted(flags)
    is_open = plan.world_source == "smallest" and plan.world_size == plan.resources.nodes
    if devices and not is_open and plan.world_source != "smallest":
        message = (
            f"-n {devices} leaves the count to each node, but the {plan.world_source} fix a world of {plan.world_size}"
        )
        raise ConfigError(Finding.error("world-mismatch", "resources.procs_per_node", message, "remove -n"))
    procs = None if devices or is_open else plan.resources.procs_per_node
    resources = plan.config.resources.replace(nodes=plan.resources.nodes, procs_per_node=procs)
    values = {name: value for name, value in plan.config.to_dict().items() if name not in left_out}
    defaults = {parameter.name: parameter.default for parameter in command.params}
    arguments = ["-m", "distcore", "run", *([f"--procs-per-node={devices}"] if devices else [])]
    for name in _PASSED_ON:
        value, flag = flags[name], f"--{name.replace('_', '-')}"
        if value not in (None, (), defaults[name]) and value is not False:
            arguments.append(flag if value is True else f"{flag}={','.join(value) if name == 'preload' else value}")
    stem = script.target if script.is_module else os.path.splitext(os.path.basename(script.target))[0]
    return Job(
        name=flags["name"] or re.sub(r"^[^a-z]+|-$", "", re.sub(r"[^a-z0-9]+", "-", stem.lower())[:30]) or "job",
        is_named=bool(flags["name"]),
        plan=plan,
        nodes=plan.resources.nodes or 1,
        procs_per_node=procs,
        arguments=(*arguments, *(["--"] if script.target.startswith("-") else []), script.target, *script.arguments),
        config=Config(**values | {"resources": resources}).to_json(),
    )
