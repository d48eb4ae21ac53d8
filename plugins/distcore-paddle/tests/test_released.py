"""What release 0.1 stored opens whole, and trains on. The files in released/ are never written again.

``engine`` is from scripts/stored_run.py on two ranks. The servers' folders are from ten steps of scripts/clicks.py.
"""

import json
import shutil
from pathlib import Path

import pytest

from distcore.testing import weight_difference

RELEASED = Path(__file__).parent / "released"


@pytest.mark.framework
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_engines_checkpoint_goes_on_as_the_run_that_wrote_it_did(launch, scripts, tmp_path, ranks):
    shutil.copytree(RELEASED / "engine", tmp_path / "engine")
    launch(ranks, {}, scripts / "stored_run.py", "resume", "engine", "resumed.json", cwd=tmp_path)
    resumed = json.loads((tmp_path / "resumed.json").read_text())
    unbroken = json.loads((RELEASED / "engine.json").read_text())
    assert resumed["extra"] == {"best": 0.25, "backend": "paddle", "world": 2}
    assert resumed["losses"] == pytest.approx(unbroken["losses"], abs=1e-6)
    assert weight_difference(resumed["weights"], unbroken["weights"]) < 1e-6


@pytest.mark.parameter_server
@pytest.mark.parametrize(("mode", "optimizer"), [("sync", "Adam"), ("async", "SGD")])
def test_a_servers_folder_loads_and_trains_on(launch, scripts, tmp_path, mode, optimizer):
    import numpy as np

    name = f"{mode}-{optimizer.lower()}"
    shutil.copytree(RELEASED / name, tmp_path / "model")
    tables = {"people": {"shard_num": 2}, "adverts": {"shard_num": 2}}
    config = {"strategy": mode, "paddle": {"servers": 1, "table_parameters": tables}}
    flags = ("--resume", "model", "--unbounded", "--optimizer", optimizer, "--steps", 10)
    launch(1, config, scripts / "clicks.py", "resumed.npz", *flags, cwd=tmp_path)
    stored = np.load(RELEASED / f"{name}.npz")
    resumed = np.load(tmp_path / "resumed.npz")
    for weight in ("first", "second", "people", "adverts"):  # the servers write six digits
        assert resumed[f"{weight}_before"] == pytest.approx(stored[f"{weight}_after"], rel=1e-4, abs=1e-5), weight
        assert abs(resumed[f"{weight}_after"] - resumed[f"{weight}_before"]).max() > 1e-3, weight
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "resumed.npz"]
