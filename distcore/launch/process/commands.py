"""Turn a backend's processes into commands, with the variables that torchrun would give them."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Mapping
from dataclasses import replace

from distcore.cluster.environment import RANK_VARIABLES, ClusterEnvironment
from distcore.errors import LaunchError
from distcore.interfaces.strategy import Process, Strategy
from distcore.launch.model import Command, Script, Settings
from distcore.launch.startup import sitecustomize
from distcore.plan.resolved import Plan
from distcore.resolve.detect import FORCE
from distcore.resolve.read import JOB_CONFIG
from distcore.supervision import rank
from distcore.supervision.progress import EVENTS_FILE

CONFIG_FILE = "config.json"


def argv_of(script: Script) -> list[str]:
    python = [sys.executable, "-u", *(["-m"] if script.is_module else [])] if script.is_python else []
    return [*python, script.target, *script.arguments]


def job_variables(env: Mapping[str, str], directory: str) -> dict[str, str]:
    """The variables that every process gets. DISTCORE_ENVIRONMENT is left out: it describes the node, not the ranks."""
    inherited = {name: value for name, value in os.environ.items() if name != FORCE}
    return {**inherited, **env, JOB_CONFIG: os.path.join(directory, CONFIG_FILE)}


def commands_for(
    backend: type[Strategy] | None,
    plan: Plan,
    node: ClusterEnvironment,
    script: Script,
    settings: Settings,
    directory: str,
) -> list[Command]:
    processes = list(backend(plan, node).processes(plan, node) if backend else Strategy.processes(plan, node))
    if not processes:
        raise LaunchError("-n 0 is for a node that runs only servers, and this job has none for it; raise -n")
    ranks = node.nodes[node.node_rank or 0].ranks
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "PYTHONUNBUFFERED": "1"}
    if len(processes) > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    if node.network_interface:  # or gloo advertises the address of the host's own name, which may be 127.0.1.1
        defaults["GLOO_SOCKET_IFNAME"] = node.network_interface
    inherited = job_variables(plan.env, directory).items()
    shared = {
        **defaults,
        **{name: value for name, value in inherited if name not in RANK_VARIABLES.values()},
        "DISTCORE_JOB_ID": str(node.job_id),
        rank.EVENTS: os.path.join(directory, EVENTS_FILE),
        # The framework's own limit is a little longer, so that the launcher can first name the missing ranks.
        rank.JOIN_TIMEOUT: str(settings.join_timeout + 5),
        "TORCHELASTIC_RUN_ID": str(node.job_id),
        "TORCHELASTIC_RESTART_COUNT": str(node.restart_count),
        "TORCHELASTIC_MAX_RESTARTS": str(settings.max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    }
    # A scheduler sends its warning, USR1, to every process. Servers must outlast the workers that save, and a script
    # that is expected to call should_stop() must survive it while it is still importing its framework.
    workers_ignore_warning = backend is not None or bool(settings.stopped_code)

    def command(process: Process) -> Command:
        is_worker = process.role == "worker"
        name = f"{'rank' if is_worker else process.role} {process.rank}"
        if is_worker:
            own = replace(node, global_rank=process.rank, local_rank=ranks.index(process.rank)).variables()
            own |= {"ROLE_NAME": settings.role_name, "ROLE_WORLD_SIZE": str(node.world_size)}
        else:
            own = {key: value for key, value in node.variables().items() if key not in ("RANK", "LOCAL_RANK")}
        own |= {
            "ROLE_RANK": str(process.rank),
            "DISTCORE_ROLE": process.role,
            rank.PROCESS: name,
            "TORCHELASTIC_ERROR_FILE": os.path.join(directory, f"error-{process.role}-{process.rank}.json"),
        }
        env = {**shared, **own, **process.env}
        runs_script = script.is_python and not process.command
        if is_worker and backend and backend.script_watcher:
            env[sitecustomize.WATCHER] = f"{','.join(backend.frameworks)} {backend.script_watcher}"
            if not (runs_script and settings.preload):  # a fork of the launcher starts no new Python
                env["PYTHONPATH"] = os.pathsep.join(filter(None, [sitecustomize.FOLDER, env.get("PYTHONPATH")]))
        return Command(
            name=name,
            is_worker=is_worker,
            argv=process.command or argv_of(script),
            env=env,
            script=script if runs_script else None,
            takes_stdin=is_worker and process.rank == 0,
            ignored_signals=[signal.SIGUSR1] if workers_ignore_warning or not is_worker else [],
            hidden_streams=settings.hidden_streams(ranks.index(process.rank)) if is_worker else [],
        )

    return [command(process) for process in processes]
