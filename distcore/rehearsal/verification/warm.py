"""Import a framework once, and fork each run from here: ``python -m distcore.rehearsal.verification.warm``.

Each line of its input is a JSON object with the modules to ``preload`` and, if there is something to run, a ``module``,
its ``arguments``, its ``variables`` and its ``log`` file. For each of those, it prints the exit code.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import runpy
import sys
import tempfile
from typing import Any

from distcore.interfaces.registry import get_registry


def serve() -> dict[str, Any] | None:
    """Return an order in each fork, and None in the server once its input ends."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what an import prints is no answer
    environ = dict(os.environ)
    for line in sys.stdin:
        order: dict[str, Any] = json.loads(line)
        _import(order["preload"])
        if "module" not in order:
            continue
        order["can_fork"] = not get_registry().call("distcore_before_fork")
        pid = os.fork()
        if pid == 0:
            answers.close()
            for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
                os.environ.pop(name, None)
            os.environ.update(environ | order["variables"])
            tempfile.tempdir = None  # an import may have read TMPDIR
            return order
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=answers)
    return None


def _import(modules: list[str]) -> None:
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")  # a pool of threads does not survive a fork
    gc.disable()
    for module in modules:
        with contextlib.suppress(Exception):  # a script that needs it will report why
            importlib.import_module(module)
    gc.freeze()
    gc.enable()


def run(order: dict[str, Any]) -> None:
    """Do what ``python -m MODULE ARG...`` would."""
    with open(os.devnull) as nothing, open(order["log"], "w") as log:
        os.dup2(nothing.fileno(), 0)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    module = order["module"]
    arguments = order["arguments"]
    if not order["can_fork"]:
        os.execv(sys.executable, [sys.executable, "-m", module, *arguments])
    if module == "distcore":
        arguments.insert(1, "--preload=distcore")  # the launcher then forks its ranks, with all that is imported
    else:
        get_registry().call("distcore_after_fork")
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def main() -> None:
    order = serve()
    if order is not None:
        run(order)


if __name__ == "__main__":
    main()
