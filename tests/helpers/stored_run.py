"""The job that wrote released/engine for Paddle and for MindSpore, and the check of resuming from that.

Usage: distcore run stored_run.py ADAPTER write|resume CHECKPOINT RESULTS

The adapter has ``CONFIG``, ``make_model(seed)``, ``make_optimizer`` and ``loss_fn``. ``write`` saves in the middle of
the second epoch and trains on, so its results are those of a run that never stopped.
"""

import json
import runpy
import shutil
import sys
from pathlib import Path

import distcore

SAVED_STEP = 7


def run_job(adapter, action, checkpoint, output):
    import numpy as np

    rows = np.random.default_rng(0).normal(size=(20, 4)).astype("float32")
    dataset = [(row[:3], row[3:]) for row in rows]
    is_writing = action == "write"
    with distcore.get_strategy(config={**adapter["CONFIG"], "batch": {"global_size": 4}}) as strategy:
        model = adapter["make_model"](seed=0 if is_writing else 1)
        engine = strategy.engine(model, adapter["make_optimizer"], adapter["loss_fn"])
        extra = {"plan": strategy.plan, "best": 0.25} if is_writing else engine.load(checkpoint)
        losses = {}
        for batch in engine.batches(dataset, epochs=3, seed=5):
            loss = engine.step(*batch)
            if engine.steps == SAVED_STEP and is_writing:
                engine.save(checkpoint, extra)
            elif engine.steps > SAVED_STEP or not is_writing:
                losses[engine.steps] = float(loss)
        weights = {name: tensor.tolist() for name, tensor in engine.full_state().items()}
        if strategy.is_main:
            plan = extra["plan"]
            stored = {"best": extra["best"], "backend": plan.backend, "world": plan.world_size}
            Path(output).write_text(json.dumps({"extra": stored, "losses": losses, "weights": weights}) + "\n")


def check_resumes(cli, backend, ranks, tests, folder):
    """Resume from the checkpoint in the plugin's folder ``tests``, and compare with the run that wrote it."""
    import pytest

    from distcore.testing import weight_difference

    shutil.copytree(tests / "released" / "engine", folder / "engine")
    flags = ("-n", ranks, "--backend", backend, "--preload", backend)
    cli(
        "run", *flags, __file__, tests / "scripts" / "stored_adapter.py", "resume", "engine", "resumed.json", cwd=folder
    )
    resumed = json.loads((folder / "resumed.json").read_text())
    unbroken = json.loads((tests / "released" / "engine.json").read_text())
    assert resumed["extra"] == {"best": 0.25, "backend": backend, "world": 2}
    assert resumed["losses"] == pytest.approx(unbroken["losses"], abs=1e-6)
    assert weight_difference(resumed["weights"], unbroken["weights"]) < 1e-6


if __name__ == "__main__":
    run_job(runpy.run_path(sys.argv[1]), *sys.argv[2:])
