"""Every layout, on real ranks, against one process of plain PyTorch."""

import json
import os

import pytest

pytestmark = [pytest.mark.framework, pytest.mark.same_answer]

TENSOR = {"model_parallel": 2}
PIPELINE = {"pipeline_stage": 2}
#: For each layout: its ranks, the case, the part of a split weight that rank 0 holds, and each rank's part of the
#: optimizer's state, where that is even.
LAYOUTS = {
    "one process": (1, {"parallel": {}}, 1, 1),
    "one process, fsdp": (1, {"parallel": {"zero_stage": 3}, "factory": True}, 1, 1),
    "ddp": (2, {"parallel": {}, "saves": True}, 1, 1),
    "ddp, factory, recompute": (2, {"parallel": {}, "factory": True, "recompute": True}, 1, 1),
    "zero1": (2, {"parallel": {"zero_stage": 1}}, 1, 1 / 2),
    "zero2": (2, {"parallel": {"zero_stage": 2}}, 1 / 2, 1 / 2),
    "fsdp": (2, {"parallel": {"zero_stage": 3}, "saves": True}, 1 / 2, 1 / 2),
    "fsdp, factory, recompute": (2, {"parallel": {"zero_stage": 3}, "factory": True, "recompute": True}, 1 / 2, 1 / 2),
    "fsdp, offload": (2, {"parallel": {"zero_stage": 3, "offload": "cpu"}}, 1 / 2, 1 / 2),
    "tensor": (2, {"parallel": TENSOR, "foreach": True}, 1 / 2, None),
    "pipeline": (2, {"parallel": {**PIPELINE, "micro_batch_num": 4}}, 1, None),
    "pipeline, gpipe": (2, {"parallel": PIPELINE, "factory": True, "torch": {"schedule": "gpipe"}}, 1, None),
    "fsdp on four": (4, {"parallel": {"zero_stage": 3}, "factory": True}, 1 / 4, 1 / 4),
    "hsdp": (4, {"parallel": {"zero_stage": 3, "shard_size": 2}}, 1 / 2, 1 / 2),
    "hybrid zero1": (4, {"parallel": {"zero_stage": 1, "shard_size": 2}}, 1, 1 / 2),
    "ddp x tensor": (4, {"parallel": TENSOR}, 1 / 2, None),
    "zero1 x tensor": (4, {"parallel": {**TENSOR, "zero_stage": 1}}, 1 / 2, None),
    "fsdp x tensor": (4, {"parallel": {**TENSOR, "zero_stage": 3}, "factory": True, "foreach": True}, 1 / 4, None),
    "ddp x pipeline": (4, {"parallel": PIPELINE}, 1, None),
    "zero1 x pipeline": (4, {"parallel": {**PIPELINE, "zero_stage": 1}}, 1, None),
    "fsdp x pipeline": (4, {"parallel": {**PIPELINE, "zero_stage": 3}, "factory": True}, 1 / 2, None),
    "tensor x pipeline": (4, {"parallel": {**TENSOR, **PIPELINE}}, 1 / 2, None),
    "four stages": (4, {"parallel": {"pipeline_stage": 4}}, None, None),
    "fsdp x tensor x pipeline": (8, {"parallel": {**TENSOR, **PIPELINE, "zero_stage": 3}}, 1 / 4, None),
}


@pytest.fixture(scope="module")
def trained(launch):
    results = {}

    def results_of(name):
        if name not in results:
            ranks = LAYOUTS[name][0]
            cases = {other: layout[1] for other, layout in LAYOUTS.items() if layout[0] == ranks}
            results.update(dict.fromkeys(cases))  # a launch that fails is not repeated
            results.update(launch("layouts.py", ranks, json.dumps(cases)))
        assert results[name], "the launch failed in an earlier test"
        return results[name]

    return results_of


@pytest.mark.parametrize("name", LAYOUTS)
def test_trains_as_plain_torch_does(trained, name):
    assert_same_answer(trained(name))


@pytest.mark.skipif("DISTCORE_TEST_GPUS" in os.environ, reason="on GPUs, every job has side groups")
def test_trains_alike_with_the_side_groups_that_gpu_jobs_use(launch, monkeypatch):
    monkeypatch.setenv("DISTCORE_TEST_SIDE_GROUPS", "1")
    cases = {name: case for name, (ranks, case, *_) in LAYOUTS.items() if ranks == 2}
    for ranks in launch("layouts.py", 2, json.dumps(cases)).values():
        assert ranks[0]["host_backend"] == "gloo"
        assert ranks[0]["default_backend"] == "device"
        assert_same_answer(ranks)


def assert_same_answer(ranks):
    main, *others = ranks
    assert main["distance"] < 1e-6
    assert [rank["distance"] for rank in others] == [0] * len(others), "only the main rank holds the full state"
    for rank in ranks:
        assert rank["log"][0] == pytest.approx(rank["log"][1], rel=2e-6)
        assert rank["evaluation"][0] == pytest.approx(rank["evaluation"][1], rel=2e-6)
        assert (rank["steps"], rank["is_tied"], rank["is_training"]) == (4, True, True)
    assert min(main["log"][1][1::2]) > 0.5, "every step is clipped"


@pytest.mark.parametrize("name", LAYOUTS)
def test_is_really_split(trained, name):
    ranks = trained(name)
    (_, case, weight, moments) = LAYOUTS[name]
    if weight:
        assert ranks[0]["up"] == 96 * weight
    if moments:
        assert [rank["moments"] for rank in ranks] == pytest.approx([moments] * len(ranks), abs=0.03)
    else:
        assert max(rank["moments"] for rank in ranks) < 0.8
    if "pipeline_stage" in case["parallel"]:
        assert ranks[-1]["up"] == 0
    for rank in ranks:
        assert [axis for axis, (torchs, ours) in rank["groups"].items() if torchs != ours] == []


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_recompute_runs_each_unit_twice(trained, name):
    assert (trained(name)[0]["calls"], trained(f"{name}, factory, recompute")[0]["calls"]) == (4, 8)
