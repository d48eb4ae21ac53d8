"""The Engine on ordinary scripts. DISTCORE_TEST_SEEDS=FIRST:COUNT draws that many scripts for each number of ranks."""

import json
import os

import pytest

pytestmark = [pytest.mark.framework, pytest.mark.timeout(0)]  # the launch has a timeout, which grows with the seeds

SEEDS = os.environ.get("DISTCORE_TEST_SEEDS", "0:3")
PARALLEL = {
    1: [{}],
    2: [{}, {"zero_stage": 1}, {"pipeline_stage": 2}],
    4: [{"zero_stage": 1, "shard_size": 2}, {"pipeline_stage": 2, "zero_stage": 1}],
}


def layouts_for(world):
    return [{"parallel": parallel, "batch": {"accumulation": 1 if world == 4 else 2}} for parallel in PARALLEL[world]]


@pytest.fixture(scope="module")
def ranks(launch, scripts, tmp_path_factory):
    """Each rank's results, from one launch for each number of ranks."""
    done = {}

    def run(world):
        if world not in done:
            done[world] = None
            folder = tmp_path_factory.mktemp("engine")
            arguments = (scripts / "engine_cases.py", folder, json.dumps(layouts_for(world)), SEEDS)
            launch(world, {}, *arguments, timeout=500 + 5 * int(SEEDS.partition(":")[2]))
            done[world] = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world)]
        return done[world]

    return run


@pytest.mark.parametrize("world", PARALLEL)
def test_each_case_passes_in_each_layout(ranks, world):
    assert [rank["passed"] for rank in ranks(world)] == [layouts_for(world)] * world


@pytest.mark.parametrize("world", PARALLEL)
def test_drawn_scripts_end_where_one_process_of_plain_paddle_does(ranks, world):
    results = [
        result for rank in ranks(world) for name, result in rank["drawn"].items() if not name.startswith("broken")
    ]
    assert results
    assert [result for result in results if "error" in result or not result["difference"] < 1e-6] == []


@pytest.mark.parametrize("part", ["loss scale", "gradient average", "resume"])
def test_the_comparison_notices_a_fault_that_is_put_in_on_purpose(ranks, part):
    assert ranks(2)[0]["drawn"][f"broken {part}"]["difference"] > 1e-3
