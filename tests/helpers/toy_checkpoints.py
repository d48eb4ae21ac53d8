"""A backend with one number for a model, to test a checkpoint's folder in one process and with no framework."""

import json
import math
import multiprocessing
import os
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import distcore
from distcore.training.checkpoint import folder
from distcore.training.checkpoint.checkpoints import Checkpoints
from distcore.training.checkpoint.hooks import CheckpointHooks
from distcore.training.checkpoint.storage import locate

FORK = multiprocessing.get_context("fork")


class Toy(CheckpointHooks):
    """It stands for the Engine too. ``while_writing`` is called in the middle of each save."""

    def __init__(self, weight=0.0, rate=0.1, trains=True):
        layout = SimpleNamespace(axes=("replicate",), shape=(1,), world_size=1, size=lambda axis: 1)
        plan = SimpleNamespace(world_size=1, precision="fp32", layout=layout, batch=SimpleNamespace(global_size=4))
        plan.parallel = SimpleNamespace(to_dict=lambda: {"data_parallel": 1})
        self.strategy = SimpleNamespace(name="toy", plan=plan, is_main=True, is_failing=False, is_set_up=True)
        self.strategy.environment = SimpleNamespace(global_rank=0, world_size=1, nodes=[None])
        self.strategy.all_gather = lambda value: [value]
        self.strategy.broadcast = lambda value: value
        self.strategy._before_teardown = ExitStack()
        self.model = self.weight = weight
        self.rate = rate
        self.optimizers = [object()] if trains else []
        self.schedulers = []
        self.warnings = []
        self.while_writing = lambda: None
        self.checkpoints = Checkpoints(self)

    def save(self, path, steps, extra=None, keep=None, wait=True, overwrite=False):
        self.checkpoints.save(path, steps, {"extra": extra, "random": {}}, keep, wait, overwrite)
        return self

    def load(self, path, missing_ok=False, trusted=False):
        """Return the save's step."""
        save = self.checkpoints.find(path, missing_ok, will_save=missing_ok)
        if save is None:
            return None
        self.extra = self.checkpoints.resume(save, None, trusted)["extra"]
        return save.manifest["steps"]

    def warn_once(self, message):
        self.warnings.append(message)

    def background_ranks(self):
        return self.strategy

    def save_state(self, save):
        def parts(weight=self.weight):
            self.while_writing()
            yield json.dumps(weight).encode()

        save.add_file("weight", parts())
        save.local_file("own/file").write_text("the framework's")

    def load_state(self, save):
        assert save.local_file("own/file").read_text() == "the framework's"
        with save.open("weight") as file:
            self.weight = json.load(file)

    def non_finite_weights(self):
        return [] if math.isfinite(self.weight) else ["weight"]

    def optimizer_settings(self):
        return {"learning rate": self.rate}

    def full_state(self):
        return {"weight": self.weight}

    def export_weights(self, export):
        export.path.mkdir()
        (export.path / "model.safetensors").write_text(json.dumps(self.weight))
        (export.path / "model.safetensors").chmod(0o600)
        return export.path / "model.safetensors"


def steps_in(path):
    """The step of each ``save-`` folder, finished or not."""
    return sorted(int(name.split("-")[1]) for name in locate(path).entries() if name.startswith("save-"))


def is_killed(action, arm):
    """Run ``action`` in a child, after ``arm(kill)`` has arranged for its death. False if it lived to the end."""

    def child():
        arm(lambda: os.kill(os.getpid(), signal.SIGKILL))
        action()

    process = FORK.Process(target=child)
    process.start()
    process.join(120)
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)


def check_kills(root, arm, every=1):
    """Kill a save at each of its writes in turn. ``arm(number, kill)`` makes that write call ``kill``."""
    resumed_at = []
    for number in range(0, 100, every):
        path = f"{root}/{number}"
        engine = Toy(1.0).save(path, 1, keep=1)
        engine.weight = 2.0
        was_killed = is_killed(lambda: engine.save(path, 2), lambda kill: arm(number, kill))  # noqa: B023
        resumed = Toy()
        resumed_at.append(resumed.load(path, missing_ok=True))
        assert (resumed.weight, resumed.warnings) == (resumed_at[-1], [])
        resumed.save(path, 3)
        assert steps_in(path) == [3], "what the kill left has been removed"
        if not was_killed:
            break
    assert resumed_at == sorted(resumed_at)
    assert min(resumed_at.count(1), resumed_at.count(2)) > 3 / every


def check_race(path, is_resumed):
    """Two jobs finish their saves at the same moment. One gets the folder, and neither loses its weights."""
    if is_resumed:
        Toy().save(path, 1)
    both = FORK.Barrier(2)
    refusals = FORK.SimpleQueue()

    def job(weight):
        engine = Toy()
        engine.load(path, missing_ok=True)
        engine.weight = weight
        engine.while_writing = lambda: both.wait(60)
        try:
            engine.save(path, 2)
        except distcore.DistcoreError as error:
            refusals.put((weight, str(error)))

    jobs = [FORK.Process(target=job, args=(weight,)) for weight in (1.0, 2.0)]
    for process in jobs:
        process.start()
    for process in jobs:
        process.join(120)
    assert [process.exitcode for process in jobs] == [0, 0]
    assert not refusals.empty(), "both jobs have saved"
    loser, refusal = refusals.get()
    assert refusals.empty(), "both jobs were refused"
    (rescued,) = folder.scan(locate(path)).refused
    assert str(rescued) in refusal
    engine = Toy()
    engine.load(rescued.for_script())
    assert engine.weight == loser
    engine.load(path)
    assert engine.weight == 3.0 - loser
