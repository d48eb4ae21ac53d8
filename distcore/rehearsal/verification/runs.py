"""Start the runs of a verification, and collect their traces."""

from __future__ import annotations

import contextlib
import json
import pickle
import select
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from distcore.cluster.network import free_port
from distcore.errors import ConfigError
from distcore.interfaces.registry import get_registry
from distcore.plan.resolved import Plan
from distcore.rehearsal import files
from distcore.rehearsal.processes import SECONDS_FOR_A_RUN, ended_badly, session, wait_for
from distcore.rehearsal.verification.trace import Request, Samples, Trace
from distcore.resolve.detect import FORCE
from distcore.resolve.read import JOB_CONFIG

_RANK = f"{__package__}.rank"
_HANG_SECONDS = 300


class Runs:
    """Runs a script one way after another, each time with files of its own unless the Request names others."""

    def __init__(self, plan: Plan, scratch: Path, server: subprocess.Popen[bytes]) -> None:
        self.plan = plan
        self.scratch = scratch
        self._server = server
        self._count = 0

    @classmethod
    @contextlib.contextmanager
    def started(cls, plan: Plan) -> Iterator[Runs]:
        with (
            files.scratch_folder() as scratch,
            open(Path(scratch, "imports"), "wb") as log,
            session(f"{__package__}.warm", [], _variables(plan), log, has_pipes=True) as server,
        ):
            runs = cls(plan, Path(scratch), server)
            runs.preload(plan.backend)
            yield runs

    def new_name(self) -> str:
        """A name for a run's folder, or for the files that several runs share."""
        self._count += 1
        return str(self._count)

    def preload(self, backend_name: str | None) -> None:
        """Start importing a backend's framework for the runs to come."""
        backend = get_registry().find("strategies", backend_name) if backend_name else None
        framework = backend and backend.framework()
        if backend and framework:
            installed = [module for module in backend.frameworks if find_spec(module)]
            self._send({"preload": [framework.module, *framework.slow_modules, *installed[:1]]})

    def run_afresh(self, request: Request) -> Trace:
        """Run one process in a new interpreter. Unlike a fork, it orders a set of strings in a way of its own."""
        folder = self._prepare(request)
        variables = _variables(self.plan) | _of_one_process()
        with open(folder / "log", "wb") as log, session(_RANK, [str(folder)], variables, log) as process:
            code = wait_for(process)
        return _collect(folder, request, code)

    def run(self, request: Request) -> Trace:
        folder = self._prepare(request)
        if request.is_one_process:
            order = {"module": _RANK, "arguments": [str(folder)], "variables": _of_one_process()}
        else:
            flags = ["--standalone", f"--hang-timeout={_HANG_SECONDS}", "-m", _RANK, str(folder)]
            # The launcher's own folder must be among those to which its ranks may write.
            order = {"module": "distcore", "arguments": ["run", *flags], "variables": {"TMPDIR": str(folder)}}
        self._send({"preload": [], "log": str(folder / "log"), **order})
        assert self._server.stdout is not None
        if not select.select([self._server.stdout], [], [], SECONDS_FOR_A_RUN)[0]:
            raise ConfigError(ended_badly("the script", None, folder / "log"))
        answer = self._server.stdout.readline()
        if not answer:
            raise ConfigError(ended_badly("the framework's import", wait_for(self._server), self.scratch / "imports"))
        return _collect(folder, request, int(answer))

    def _prepare(self, request: Request) -> Path:
        folder = self.scratch / self.new_name()
        folder.mkdir()
        (folder / "request").write_bytes(pickle.dumps(replace(request, files=request.files or folder.name)))
        return folder

    def _send(self, order: dict[str, object]) -> None:
        assert self._server.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # the missing answer is reported
            self._server.stdin.write(json.dumps(order).encode() + b"\n")


def _variables(plan: Plan) -> dict[str, str]:
    return {**plan.env, JOB_CONFIG: plan.config.to_json()}


def _of_one_process() -> dict[str, str]:
    """What a launcher would set, for a script that reads it or starts its process group itself."""
    numbers = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1, "MASTER_PORT": free_port()}
    return {FORCE: "local", "MASTER_ADDR": "127.0.0.1"} | {name: str(number) for name, number in numbers.items()}


def _collect(folder: Path, request: Request, code: int | None) -> Trace:
    """Merge the ranks' traces: the main rank's, with every data rank's samples, and the failure that came first."""
    paths = sorted(folder.glob("trace-*"), key=lambda path: path.stat().st_mtime_ns)
    ranks: dict[str, Trace] = {path.name: pickle.loads(path.read_bytes()) for path in paths}
    trace = ranks.get("trace-0", Trace())
    by_data_rank = {rank.data_rank: rank for rank in ranks.values()}
    trace.steps = {
        key: replace(step, samples=sum((rank.steps[key].samples for rank in by_data_rank.values()), Samples()))
        for key, step in trace.steps.items()
        if all(key in rank.steps for rank in by_data_rank.values())
    }
    trace.failures = next((rank.failures for rank in ranks.values() if rank.failures), [])
    was_signalled = request.signal_after in trace.steps
    if code != 0 and not trace.failures and not (code and was_signalled):
        trace.failures = [ended_badly("the script", code, folder / "log")]
    return trace
