"""The Engine on ordinary scripts' habits. Set DISTCORE_TEST_DRAWS to try more combinations of them."""

import json
import os

import pytest

pytestmark = pytest.mark.framework

ACCUMULATED = {"batch": {"accumulation": 2}}
LAYOUTS = {
    1: {"alone": ACCUMULATED},
    2: {
        "data": ACCUMULATED,
        "sharded": {"parallel": {"zero_stage": 1}, **ACCUMULATED},
        "pipeline": {"parallel": {"pipeline_stage": 2}, **ACCUMULATED},
    },
    4: {
        "data and sharded": {"parallel": {"zero_stage": 1, "shard_size": 2}},
        "sharded and pipeline": {"parallel": {"pipeline_stage": 2, "zero_stage": 1}},
    },
}


@pytest.mark.parametrize("world", LAYOUTS)
def test_habits_end_where_one_process_of_plain_paddle_does(launch, scripts, tmp_path, world):
    draws = os.environ.get("DISTCORE_TEST_DRAWS", 1)
    done = launch(world, {}, scripts / "engine_cases.py", tmp_path, json.dumps(LAYOUTS[world]), draws)
    assert done.stdout.count("drawn_combinations") == len(LAYOUTS[world])
