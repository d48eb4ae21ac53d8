"""One rank of one run, as a program: ``python -m distcore.rehearsal.verification.rank FOLDER``.

FOLDER holds the pickled Request, and gets this rank's Trace.
"""

from __future__ import annotations

import os
import pickle
import random
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

from distcore.interfaces.rehearsal import Framework
from distcore.rehearsal import files
from distcore.rehearsal.files.overlay import Overlay
from distcore.rehearsal.own_loops import refuse_own_loops
from distcore.rehearsal.patching import after_import
from distcore.rehearsal.script import Script
from distcore.rehearsal.verification import one_process
from distcore.rehearsal.verification.recorder import Recorder
from distcore.rehearsal.verification.trace import Request
from distcore.training.observer import observers

#: Not a seed that a script is likely to set, which would hide that it does so only on some ranks.
_SEED = 702_113


def main(folder: Path) -> None:
    request: Request = pickle.loads((folder / "request").read_bytes())
    rank = int(os.environ.get("RANK", 0))
    overlay = files.protect(request.scratch, request.files)
    if not request.is_restart:
        for path in request.hidden:
            _hide(overlay, path)
    if request.is_one_process:
        one_process.stand_in_for(request.world_size)
    if request.is_restart:
        os.environ["TORCHELASTIC_RESTART_COUNT"] = "1"

    seed = _SEED + rank if request.has_seed_per_rank else _SEED
    random.seed(seed)
    after_import("numpy.random", lambda module: module.seed(seed))
    for framework in files.frameworks():
        after_import(framework.module, partial(_prepare, framework, seed, request.has_dropout))

    refuse_own_loops(files.frameworks())

    script = Script(request.command)
    recorder = Recorder(request, script, folder / f"trace-{rank}")
    observers.append(recorder)
    try:
        script.run()
    except (Exception, SystemExit) as error:
        recorder.fail(error)
        raise
    recorder.close()


def _prepare(framework: Framework, seed: int, has_dropout: bool, module: ModuleType) -> None:
    framework.seed(seed)
    if not has_dropout:
        framework.disable_dropout()


def _hide(overlay: Overlay, path: str) -> None:
    if "://" not in path:
        overlay.hide(path)
        return
    import fsspec

    bucket, key = fsspec.url_to_fs(path)
    if bucket.exists(key):
        bucket.rm(key, recursive=True)  # it is diverted


if __name__ == "__main__":
    main(Path(sys.argv[1]))
