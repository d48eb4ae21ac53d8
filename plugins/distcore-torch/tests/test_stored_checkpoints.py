"""Checkpoints that a released commit wrote open whole, and train on as that commit would have."""

import pytest

pytestmark = pytest.mark.framework


def test_checkpoints_of_version_2_open_whole_and_train_on(launch, tmp_path):
    from version_2_job import JOBS, WHOLE

    assert launch("version_2.py", 2, tmp_path) == {name: [WHOLE, WHOLE] for name in JOBS["torch"]}
