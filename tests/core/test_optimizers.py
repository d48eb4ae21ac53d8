"""What make_optimizer returns is told apart by what each part is."""

import pytest

import distcore
from distcore.training.optimizers import require_one, sort_optimizers


class Optimizer:
    def step(self):
        pass


class Scheduler:
    def step(self):
        pass


MUON = Optimizer()
ADAMW = Optimizer()
WARM_UP = Scheduler()
DECAY = Scheduler()


def is_optimizer(part):
    return isinstance(part, Optimizer)


@pytest.mark.parametrize(
    ("made", "optimizers", "schedulers"),
    [
        (MUON, [MUON], []),
        ((MUON, None), [MUON], []),
        ((WARM_UP, MUON), [MUON], [WARM_UP]),
        ([MUON, ADAMW], [MUON, ADAMW], []),
        (([MUON, ADAMW], [WARM_UP, DECAY]), [MUON, ADAMW], [WARM_UP, DECAY]),
        ([(MUON, WARM_UP), (ADAMW, DECAY)], [MUON, ADAMW], [WARM_UP, DECAY]),
        ([(MUON, WARM_UP), (MUON, DECAY)], [MUON], [WARM_UP, DECAY]),
    ],
)
def test_each_part_is_told_by_what_it_is(made, optimizers, schedulers):
    assert sort_optimizers(made, is_optimizer) == (optimizers, schedulers)


@pytest.mark.parametrize(
    ("made", "words"),
    [(None, "returned None"), ([WARM_UP], "returned Scheduler"), ((MUON, 0.1), "a float"), ({"a": MUON}, "a dict")],
)
def test_anything_else_is_refused(made, words):
    with pytest.raises(distcore.ConfigError, match=words):
        sort_optimizers(made, is_optimizer)


def test_a_backend_that_steps_one_names_the_others():
    with pytest.raises(distcore.ConfigError, match=r"2 optimizers \(Optimizer and Optimizer\).* paddle steps only one"):
        require_one("paddle", "optimizer", [MUON, ADAMW])
