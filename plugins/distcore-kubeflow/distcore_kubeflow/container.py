"""The entry point of a pod that has a snapshot: ``python -m distcore_kubeflow.container ARCHIVE FOLDER ARGUMENT...``"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NoReturn

import distcore


def main(archive: str, folder: str, *arguments: str) -> NoReturn:
    # A job that works on a volume stays there, so that what it writes to relative paths outlives the pod.
    is_on_a_volume = any(os.path.ismount(path) for path in (Path.cwd(), *Path.cwd().parents) if path != path.parent)
    distcore.Snapshot.enter(archive, folder, change_directory=not is_on_a_volume)
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except distcore.DistcoreError as error:
        sys.exit(f"distcore: error: {error}")
