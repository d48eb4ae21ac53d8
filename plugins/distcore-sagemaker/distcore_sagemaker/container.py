"""The entry point of a submitted job's containers: ``python -m distcore_sagemaker.container``.

SageMaker describes a job in files, and its training toolkit turns them into variables and reports a failure. A
container with an entry point of its own does not run the toolkit, so this module does those things.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

import distcore
from distcore_sagemaker.host import base_folder, host_variables, network_defaults, read_config
from distcore_sagemaker.payload import SNAPSHOT_ARCHIVE, SNAPSHOT_CHANNEL, Payload

_TOOLKIT_ENTRY = "distcore_entry.py"
#: SageMaker keeps the first 1024 characters of a failure's reason, and adds the exit code after ours.
_REASON_BYTES = 900
_FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def main() -> int:
    base = base_folder()
    hyperparameters = read_config(base, "hyperparameters")
    payload = Payload.from_hyperparameters(hyperparameters)
    if (base / "code").is_dir() and any((base / "code").iterdir()):
        os.chdir(base / "code")
    _enter_snapshot(base, payload)
    if payload.uses_toolkit:
        _start_toolkit(base / "code")
    variables = host_variables(base, hyperparameters)
    environ = {**network_defaults(base), **os.environ, **variables, "DISTCORE_CONFIG": payload.config}
    if distcore.get_environment("sagemaker", variables).role != "worker":
        return _run(payload.script_command(sys.executable), environ | _config_variables(payload))
    return _run([sys.executable, *payload.arguments], environ)


def run_script(directory: str) -> NoReturn:
    """Runs in each process that the toolkit starts. It reads the job again, since mpirun passes on few variables."""
    base = base_folder()
    payload = Payload.from_hyperparameters(read_config(base, "hyperparameters"))
    os.chdir(directory)
    _enter_snapshot(base, payload)
    environ = {**network_defaults(base), **os.environ, **_config_variables(payload), "DISTCORE_CONFIG": payload.config}
    _exec([*payload.script_command(sys.executable), *sys.argv[1:]], environ)


def _enter_snapshot(base: Path, payload: Payload) -> None:
    if payload.snapshot_folder is not None:
        distcore.Snapshot.enter(base / "input" / "data" / SNAPSHOT_CHANNEL / SNAPSHOT_ARCHIVE, payload.snapshot_folder)


def _config_variables(payload: Payload) -> dict[str, str]:
    """The config's ``env``, for a script that ``distcore run`` does not start."""
    return dict(distcore.Config(env=json.loads(payload.config).get("env")).env)


def _start_toolkit(code: Path) -> NoReturn:
    """The toolkit only runs a file in its code folder, and only passes arguments of the form ``--name value``."""
    if find_spec("sagemaker_training") is None:
        raise distcore.LaunchError(
            "sagemaker.distribution asks for a launcher of the sagemaker-training toolkit, which the image lacks; "
            "install it there, or remove that strategy"
        )
    code.mkdir(exist_ok=True)
    (code / _TOOLKIT_ENTRY).write_text(
        f"from distcore_sagemaker.container import run_script\n\nrun_script({os.getcwd()!a})\n", encoding="ascii"
    )
    train = [sys.executable, "-c", "from sagemaker_training.trainer import train; train()"]
    _exec(train, {**os.environ, "SAGEMAKER_PROGRAM": _TOOLKIT_ENTRY})


def _exec(command: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    """Replace this process, so that signals reach the command directly and its exit code is ours."""
    try:
        os.execvpe(command[0], list(command), environ)
    except OSError as error:
        raise _cannot_start(command, error) from None


def _run(command: Sequence[str], environ: Mapping[str, str]) -> int:
    """Run the command, passing signals on to it. If it fails, the end of its stderr is the job's failure reason."""
    reader, writer = os.pipe()
    try:
        process = subprocess.Popen(command, env=environ, stderr=writer)
    except OSError as error:
        raise _cannot_start(command, error) from None
    finally:
        os.close(writer)
    for number in _FORWARDED_SIGNALS:
        signal.signal(number, lambda received, _: process.send_signal(received))
    tail = bytearray()

    def copy_stderr() -> None:
        with open(sys.stderr.fileno(), "wb", closefd=False) as stderr:
            while chunk := os.read(reader, 1 << 16):
                tail[:] = (tail + chunk)[-_REASON_BYTES:]
                stderr.write(chunk)
                stderr.flush()

    copier = threading.Thread(target=copy_stderr, daemon=True)
    copier.start()
    code = process.wait()
    copier.join(5)  # a process that the job left behind may keep the pipe open
    code = code if code >= 0 else 128 - code
    if code:
        _write_failure(f"{tail.decode(errors='replace').strip()}\nexit code: {code}".strip())
    return code


def _cannot_start(command: Sequence[str], error: OSError) -> distcore.LaunchError:
    return distcore.LaunchError(f"cannot start {command[0]}: {error.strerror}; is it in the image?")


def _write_failure(reason: str) -> None:
    """A reason that the script has written itself is kept."""
    with contextlib.suppress(OSError), open(base_folder() / "output" / "failure", "x", encoding="utf-8") as file:
        file.write(reason)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except distcore.DistcoreError as problem:
        _write_failure(f"distcore: error: {problem}")
        sys.exit(f"distcore: error: {problem}")
