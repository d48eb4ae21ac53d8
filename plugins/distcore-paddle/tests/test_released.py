"""What release 0.1 stored opens whole, and trains on. The files in released/ are never written again.

``engine`` is from stored_run.py on two ranks. The servers' folders are from ten steps of scripts/clicks.py.
"""

import shutil
from pathlib import Path

import pytest
import stored_run

RELEASED = Path(__file__).parent / "released"


@pytest.mark.framework
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_engines_checkpoint_goes_on_as_the_run_that_wrote_it_did(cli, tmp_path, ranks):
    stored_run.check_resumes(cli, "paddle", ranks, RELEASED.parent, tmp_path)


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
