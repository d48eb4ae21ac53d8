"""What release 0.1 stored opens whole, and trains on. The files in released/ are never written again.

``engine`` is from scripts/stored_run.py on two ranks.
"""

import json
import shutil
from pathlib import Path

import pytest

from distcore.testing import weight_difference

pytestmark = pytest.mark.framework

RELEASED = Path(__file__).parent / "released"


def test_an_engines_checkpoint_goes_on_as_the_run_that_wrote_it_did(cli, scripts, tmp_path):
    shutil.copytree(RELEASED / "engine", tmp_path / "engine")
    script = (scripts / "stored_run.py", "resume", "engine", "resumed.json")
    cli("run", "-n", 2, "--backend", "mindspore", *script, cwd=tmp_path)
    resumed = json.loads((tmp_path / "resumed.json").read_text())
    unbroken = json.loads((RELEASED / "engine.json").read_text())
    assert resumed["extra"] == {"best": 0.25, "backend": "mindspore", "world": 2}
    assert resumed["losses"] == pytest.approx(unbroken["losses"], abs=1e-6)
    assert weight_difference(resumed["weights"], unbroken["weights"]) < 1e-6
