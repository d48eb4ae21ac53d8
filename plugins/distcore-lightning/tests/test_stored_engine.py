"""Checkpoints that a released commit's Engine wrote open whole, and train on as that commit would have."""

import pytest

pytestmark = pytest.mark.framework


def test_checkpoints_of_version_2_open_whole_and_train_on(job):
    from version_2_job import JOBS, WHOLE

    launcher = ("-m", "distcore", "run", "--preload", "pytorch_lightning,deepspeed,torch._dynamo", "-n", "2")
    assert job("stored_engine", *launcher) == [dict.fromkeys(JOBS["lightning"], WHOLE)] * 2
