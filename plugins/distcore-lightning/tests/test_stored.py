"""Checkpoints that a released Trainer wrote in the middle of an epoch, and of an accumulation window."""

import pytest

pytestmark = pytest.mark.framework


@pytest.mark.parametrize("preset", ["ddp", "fsdp2", "deepspeed_stage_2"])
def test_a_released_checkpoint_trains_on_to_one_processs_weights(programs, by_case, preset):
    for result in by_case(programs, f"stored {preset}"):
        assert result["difference"] < 1e-6
        assert result["first step"] == 4
        assert result["last step"] == 9
