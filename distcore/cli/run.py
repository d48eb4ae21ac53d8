"""distcore run"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from distcore.cli.shared import config_flags, config_from_flags, devices_wanted, job_arguments, print_findings
from distcore.cluster.environment import PRIORITY_MPI, PRIORITY_SCHEDULER, ClusterEnvironment, Variables
from distcore.config.job import Config
from distcore.errors import ConfigError, DistcoreError, LaunchError
from distcore.findings import Finding, errors_in
from distcore.interfaces.first_party import install_hint, missing_plugins
from distcore.interfaces.registry import Registry, get_registry
from distcore.launch.early_stop import EarlyStop
from distcore.launch.flags import LAUNCHER_OPTIONS
from distcore.launch.grace import DEFAULT_GRACE, find_grace
from distcore.launch.job import run_node, run_with_torchrun
from distcore.launch.model import Script, Settings
from distcore.launch.nodes.placement import PlacementFlags, count_workers, find_placement
from distcore.launch.torchrun import HANDOVER_FLAGS, TORCHRUN_OPTIONS, OutputFlags, torchrun_arguments
from distcore.plan.resolved import Plan
from distcore.resolve.detect import detect
from distcore.resolve.planning import Resolution, check_script, prepare, resolve
from distcore.resolve.read import job_config, read


@click.command(
    "run", params=[*LAUNCHER_OPTIONS, *TORCHRUN_OPTIONS], context_settings={"allow_interspersed_args": False}
)
@config_flags
@click.option("--node-rank", type=click.IntRange(0), metavar="N", help="This node's index, from 0.")
@click.option("--main-address", "--master-addr", "main_address", metavar="HOST", help="The address of node 0.")
@click.option(
    "--main-port",
    "--master-port",
    "main_port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="The port on node 0.",
)
@click.option("--job-id", "--rdzv-id", "job_id", metavar="ID", help="Keeps this job's nodes apart from another job's.")
@click.option("--standalone", is_flag=True, help="One node, whatever the environment says.")
@job_arguments
def command(**flags: Any) -> None:
    """Check the config, then start and watch this node's processes."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # a request for stacks must not kill a node that waits for others
    early_stop = EarlyStop(DEFAULT_GRACE if flags["grace"] is None else flags["grace"])
    early_stop.trap(signal.SIGUSR1)
    plugins = get_registry()
    script = script_from(flags)
    _require_present(script)
    environment = _detect_environment(plugins, flags["standalone"])
    node_range = flags["nodes"] if ":" in (flags["nodes"] or "") else None
    has_no_workers = flags["procs_per_node"] == "0"
    # Neither a range of nodes nor a node that runs only servers can be written in a config.
    unset: dict[str, None] = {}
    if node_range:
        unset["nodes"] = None
    if has_no_workers:
        unset["procs_per_node"] = None
    overrides = config_from_flags(flags | unset)
    source = read(plugins, flags["files"] or job_config(), overrides)
    prepared = prepare(plugins, source.config, source.findings)

    def script_findings(plan: Plan | None) -> list[Finding]:
        file = _source_file(script)
        return check_script(plugins, plan, file, script.arguments, overrides) if plan and file else []

    def report(result: Resolution) -> Plan:
        result.findings += script_findings(result.plan)
        result.findings = source.located(result.findings)
        plan = result.require_plan()
        print_findings(plan.warnings)
        return plan

    if errors_in(prepared.findings):
        report(resolve(plugins, prepared))
    config = prepared.config
    needs_torchrun = node_range or any(flags[name] for name in HANDOVER_FLAGS)
    if needs_torchrun or (environment.elastic and not flags["standalone"]):
        # The ranks check the rest, once they know the world size.
        print_findings(source.located([*prepared.findings, *script_findings(_plan_under_torchrun(plugins, prepared))]))
        nodes = flags["nodes"] or config.resources.nodes
        wanted = devices_wanted(flags)
        arguments = torchrun_arguments(flags, nodes, wanted or config.resources.procs_per_node)
        settings = _settings(flags, config, plugins, environment)
        sys.exit(run_with_torchrun(config, arguments, script, settings, early_stop))
    if flags["hang_timeout"] and not (prepared.backend and prepared.backend.script_watcher):
        _warn_unless_it_reports(plugins, script)
    given = PlacementFlags(**{name: flags[name] for name in PlacementFlags._fields})
    placement = find_placement(given, config, environment)
    workers = 0 if has_no_workers else count_workers(config, placement.num_nodes, devices_wanted(flags), environment)
    if _output_flags(flags).needs_log_files and not flags["log_dir"]:
        flags["log_dir"] = tempfile.mkdtemp(prefix="distcore-logs-")
        click.echo(f"distcore: the log files are in {flags['log_dir']}; choose a folder with --log-dir", err=True)
    sys.exit(
        run_node(
            plugins,
            prepared,
            report,
            placement=placement,
            workers=workers,
            environment=environment,
            script=script,
            settings=_settings(flags, config, plugins, environment),
            early_stop=early_stop,
        )
    )


def _detect_environment(plugins: Registry, is_standalone: bool) -> ClusterEnvironment:
    try:
        detection = detect(plugins, os.environ)
    except DistcoreError as error:
        if not is_standalone:
            raise
        detection = detect(plugins, {}, "local")
        detection.warnings.append(f"--standalone ignores the environment, which cannot be read: {error}")
    for message in detection.warnings:
        click.echo(f"distcore: warning: {message}", err=True)
    return detection.environment


def script_from(flags: dict[str, Any]) -> Script:
    if flags["no_python"] and (flags["module"] or flags["preload"]):
        raise click.UsageError("--no-python cannot go with -m or --preload, which are for Python")
    return Script(
        target=flags["script"],
        arguments=flags["arguments"],
        is_module=flags["module"],
        is_python=not flags["no_python"],
    )


def _require_present(script: Script) -> None:
    """Report a missing script once, instead of once from every rank."""
    if script.is_module:
        package = script.target.partition(".")[0]
        if not (os.path.isdir(package) or os.path.exists(f"{package}.py") or (package and find_spec(package))):
            raise LaunchError(f"there is no module {script.target!r}; install it, or run from the folder that holds it")
    elif not script.is_python and shutil.which(script.target) is None:
        raise LaunchError(f"there is no program {script.target!r}; give its path, and make it executable")
    elif script.is_python and not os.path.exists(script.target):
        raise LaunchError(f"there is no script {script.target!r}; check the path, or use -m for a module")


def _source_file(script: Script) -> str | None:
    """The Python file that the ranks will run. A module's file is found without importing its packages."""
    if not script.is_module:
        return script.target if script.is_python else None
    package, *inner = script.target.split(".")
    spec = find_spec(package)
    installed = (spec.submodule_search_locations if spec else None) or ()
    paths = [os.path.join(folder, *inner) for folder in (package, *installed)]
    files = [path + ending for path in paths for ending in (f"{os.sep}__main__.py", ".py")]
    return next(filter(os.path.isfile, files), spec.origin if spec and not inner else None)


def _warn_unless_it_reports(plugins: Registry, script: Script) -> None:
    """With no watcher, ``--hang-timeout`` sees only what a script tells it through distcore."""
    with contextlib.suppress(OSError):
        path = _source_file(script)
        if path and os.path.isfile(path) and b"distcore" in Path(path).read_bytes():
            return
    watching = [f"--backend {backend.name}" for backend in plugins.classes("strategies") if backend.script_watcher]
    fix = "call strategy.heartbeat() in its loop" + (f", or pass {' or '.join(sorted(watching))}" if watching else "")
    message = f"--hang-timeout cannot watch {script.target}, unless something that it runs uses distcore"
    click.echo(f"distcore: warning: {message}; {fix}", err=True)


def _plan_under_torchrun(plugins: Registry, prepared: Resolution) -> Plan | None:
    """The plan as a script sees it under torchrun, where no backend sets variables for the ranks."""
    any_size = prepared.config.resources.replace(nodes=None, procs_per_node=None)
    plan = resolve(plugins, replace(prepared, config=prepared.config.replace(resources=any_size))).plan
    return replace(plan, backend=None) if plan else None


def _output_flags(flags: dict[str, Any]) -> OutputFlags:
    return OutputFlags(**{name: flags[name] for name in OutputFlags._fields})


def _settings(flags: dict[str, Any], config: Config, plugins: Registry, environment: ClusterEnvironment) -> Settings:
    if flags["log_dir"]:
        try:
            os.makedirs(flags["log_dir"], exist_ok=True)
        except OSError as error:
            raise LaunchError(f"cannot use --log-dir {flags['log_dir']}: {error.strerror}") from None

    def hook(name: str) -> Callable[[], None]:
        def call() -> None:
            findings = errors_in(plugins.call(name))
            if findings:
                raise ConfigError(findings)

        return call

    def before_fork() -> None:
        for plugin, modules in missing_plugins(plugins, "modules").items():
            loaded = [module for module in modules if module in sys.modules]
            if loaded:
                raise LaunchError(
                    f"--preload imported {loaded[0]}, which only its plugin can fork safely; {install_hint(plugin)}"
                )
        hook("distcore_before_fork")()

    variables = Variables(os.environ)
    # A scheduler, like mpirun, gathers the output of all the tasks that it starts.
    is_task = environment.creates_processes_externally and environment.priority in (PRIORITY_SCHEDULER, PRIORITY_MPI)
    return Settings(
        grace=find_grace(flags["grace"], environment, os.environ),
        join_timeout=flags["join_timeout"],
        max_restarts=flags["max_restarts"],
        hang_timeout=flags["hang_timeout"],
        collective_timeout=config.collective_timeout,
        hidden_streams=_output_flags(flags).hidden_streams,
        role_name=flags["role"] or "default",
        prefix=not flags["no_prefix"],
        log_dir=flags["log_dir"],
        preload=[module for group in flags["preload"] for module in group.replace(",", " ").split()],
        stopped_code=variables.integer("stopped_code", "DISTCORE_STOPPED_CODE") or 0,
        node_lost_code=variables.integer("node_lost_code", "DISTCORE_NODE_LOST_CODE") or 0,
        shares_log=is_task,
        before_fork=before_fork,
        after_fork=hook("distcore_after_fork"),
    )
