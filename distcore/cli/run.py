"""distcore run"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from dataclasses import fields
from importlib.util import find_spec
from typing import Any

import click

from distcore.cli.shared import config_flags, config_from_flags, devices_wanted, options, print_findings
from distcore.cluster.environment import Variables
from distcore.cluster.rank import DEFAULT_JOIN_TIMEOUT
from distcore.config.job import Config
from distcore.config.values import as_number
from distcore.errors import ConfigError, LaunchError
from distcore.findings import errors_in
from distcore.interfaces.first_party import install_hint, missing_plugins
from distcore.interfaces.registry import Registry, get_registry
from distcore.launch.job import run_elastic, run_node
from distcore.launch.model import Script, Settings
from distcore.launch.nodes.place import PlaceFlags, count_workers, find_place
from distcore.plan.resolved import Plan
from distcore.resolve.detect import detect
from distcore.resolve.planning import Resolution, prepare, resolve
from distcore.resolve.read import job_config, read

_RENDEZVOUS = ("rdzv-backend", "rdzv-endpoint", "rdzv-conf")


def _seconds(text: str | float) -> float:
    if not 0 <= (seconds := as_number(text)) <= 1e7:
        raise ValueError(f"expected from 0 to 10,000,000 seconds, got {text}")
    return seconds


#: What ``submit`` passes on to the ``run`` of each node.
launcher_flags = options(
    click.option(
        "--grace", type=_seconds, default=10.0, metavar="S", help="Seconds between TERM and KILL; default 10."
    ),
    click.option(
        "--join-timeout",
        type=_seconds,
        default=DEFAULT_JOIN_TIMEOUT,
        metavar="S",
        help="Seconds to wait for a node or a rank that has not come; default 600.",
    ),
    click.option(
        "--max-restarts", type=click.IntRange(0), default=0, metavar="N", help="Restart a failed one-node job."
    ),
    click.option("--no-prefix", is_flag=True, help="Do not put the rank in front of each line."),
    click.option("--log-dir", metavar="DIR", help="Also keep each process's output in a file here."),
    click.option("--preload", metavar="MODULE[,MODULE]", multiple=True, help="Import these once, and fork the ranks."),
    click.option("--no-python", is_flag=True, help="SCRIPT is a program of its own."),
    click.option("-m", "--module", is_flag=True, help="SCRIPT is a module's name."),
)
job_arguments = options(
    click.option("-c", "--config", "files", metavar="FILE", multiple=True, help="A config; later ones win."),
    click.argument("script"),
    click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARG]..."),
)


@click.command("run", context_settings={"allow_interspersed_args": False})
@config_flags
@launcher_flags
@click.option("--node-rank", type=click.IntRange(0), metavar="N", help="This node's index, from 0.")
@click.option("--main-address", "--master-addr", "main_address", metavar="HOST", help="Where node 0 is reached.")
@click.option(
    "--main-port", "--master-port", "main_port", type=click.IntRange(1, 65535), metavar="PORT", help="Its port."
)
@click.option("--job-id", "--rdzv-id", "job_id", metavar="ID", help="Tells this job's nodes from another's.")
@click.option("--standalone", is_flag=True, help="One node, whatever the environment says.")
@options(*(click.option(f"--{name}", metavar="TEXT", help="Hands the job to torchrun.") for name in _RENDEZVOUS))
@job_arguments
def command(**flags: Any) -> None:
    """Check the config, then start and watch this node's processes."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # a request for stacks must not kill a node that awaits the others
    plugins, script = get_registry(), script_from(flags)
    _require_present(script)
    detection = detect(plugins, os.environ)
    for message in detection.warnings:
        click.echo(f"distcore: warning: {message}", err=True)
    environment, node_range = detection.environment, flags["nodes"] if ":" in (flags["nodes"] or "") else None
    source = read(
        plugins, flags["files"] or job_config(), config_from_flags(flags | {"nodes": None} if node_range else flags)
    )
    prepared = prepare(plugins, source.config, source.findings)

    def report(result: Resolution) -> Plan:
        result.findings = source.located(result.findings)
        plan = result.require_plan()
        print_findings(plan.warnings)
        return plan

    if errors_in(prepared.findings):
        report(resolve(plugins, prepared))
    settings, config = _settings(flags, plugins), prepared.config
    if node_range or environment.elastic or any(flags[name.replace("-", "_")] for name in _RENDEZVOUS):
        print_findings(source.located(prepared.findings))  # the ranks check the rest, once they know their world
        sys.exit(run_elastic(config, _torchrun_flags(flags, config), script, settings))
    given = PlaceFlags(**{field.name: flags[field.name] for field in fields(PlaceFlags)})
    place = find_place(given, config, environment)
    workers = count_workers(config, place.num_nodes, devices_wanted(flags), environment)
    sys.exit(
        run_node(
            plugins,
            prepared,
            report,
            place=place,
            workers=workers,
            environment=environment,
            script=script,
            settings=settings,
        )
    )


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
    """One line here, instead of one from every rank."""
    import shutil

    if script.is_module:
        package = script.target.partition(".")[0]
        if not (os.path.isdir(package) or os.path.exists(f"{package}.py") or (package and find_spec(package))):
            raise LaunchError(f"there is no module {script.target!r}; install it, or run from the folder that holds it")
    elif not script.is_python and shutil.which(script.target) is None:
        raise LaunchError(f"there is no program {script.target!r}; give its path, and make it executable")
    elif script.is_python and not os.path.exists(script.target):
        raise LaunchError(f"there is no script {script.target!r}; check the path, or use -m for a module")


def _settings(flags: dict[str, Any], plugins: Registry) -> Settings:
    if flags["log_dir"]:
        try:
            os.makedirs(flags["log_dir"], exist_ok=True)
        except OSError as error:
            raise LaunchError(f"cannot use --log-dir {flags['log_dir']}: {error.strerror}") from None

    def hook(name: str) -> Callable[[], None]:
        def call() -> None:
            if findings := errors_in(plugins.call(name)):
                raise ConfigError(findings)

        return call

    def before_fork() -> None:
        for plugin, modules in missing_plugins(plugins, "modules").items():
            if loaded := [module for module in modules if module in sys.modules]:
                raise LaunchError(
                    f"--preload imported {loaded[0]}, which only its plugin can fork safely; {install_hint(plugin)}"
                )
        hook("distcore_before_fork")()

    return Settings(
        grace=flags["grace"],
        join_timeout=flags["join_timeout"],
        max_restarts=flags["max_restarts"],
        prefix=not flags["no_prefix"],
        log_dir=flags["log_dir"],
        preload=[module for group in flags["preload"] for module in group.replace(",", " ").split()],
        stopped_code=Variables(os.environ).integer("stopped_code", "DISTCORE_STOPPED_CODE") or 0,
        before_fork=before_fork,
        after_fork=hook("distcore_after_fork"),
    )


def _torchrun_flags(flags: dict[str, Any], config: Config) -> list[str]:
    """Only what was given, so that torchrun reads the rest from its own variables."""
    values = {
        "nnodes": flags["nodes"] or config.resources.nodes,
        "nproc-per-node": devices_wanted(flags) or config.resources.procs_per_node,
        "node-rank": flags["node_rank"],
        "master-addr": flags["main_address"],
        "master-port": flags["main_port"],
        "rdzv-id": flags["job_id"],
        "max-restarts": flags["max_restarts"] or None,
        **{name: flags[name.replace("-", "_")] for name in _RENDEZVOUS},
    }
    given = [f"--{name}={value}" for name, value in values.items() if value is not None]
    return [*given, "--standalone"] if flags["standalone"] else given
