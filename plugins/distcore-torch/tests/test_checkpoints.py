"""Saving, being killed, and resuming, in the same layout and in others."""

import json

import pytest

pytestmark = pytest.mark.framework

SAVED = {
    "ddp": {},
    "zero1": {"zero_stage": 1},
    "fsdp": {"zero_stage": 3},
    "tensor": {"model_parallel": 2},
    "pipeline": {"pipeline_stage": 2},
}
#: For each job that is killed while it saves: whether it waits for the save.
KILLED = {"killed": True, "killed in the background": False}
#: For each resumption: its ranks, the checkpoint of two ranks that it starts from, and its layout.
RESUMED = {
    **{f"{name} again": (2, name, parallel) for name, parallel in SAVED.items()},
    **{f"{name} onto four": (4, name, parallel) for name, parallel in SAVED.items()},
    **{f"{name}, onto four": (4, name, {"zero_stage": 3}) for name in KILLED},
    "pipeline onto fsdp x tensor": (4, "pipeline", {"zero_stage": 3, "model_parallel": 2}),
    "tensor onto fsdp x pipeline": (4, "tensor", {"zero_stage": 3, "pipeline_stage": 2}),
    "fsdp onto zero1 x tensor": (4, "fsdp", {"zero_stage": 1, "model_parallel": 2}),
    "zero1 onto hsdp": (4, "zero1", {"zero_stage": 3, "shard_size": 2}),
    "fsdp onto offload": (2, "fsdp", {"zero_stage": 3, "offload": "cpu"}),
    "fsdp onto ddp": (2, "fsdp", {}),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def cases(launch, root):
    def resumptions(ranks):
        return {name: ["resume", *rest] for name, (count, *rest) in RESUMED.items() if count == ranks}

    first = {name: ["save", name, parallel] for name, parallel in SAVED.items()}
    first |= {"own": ["own_state"], "refusals": ["refusals"], **resumptions(2)}
    results = launch("resume.py", 2, root, json.dumps(first))
    for name, wait in KILLED.items():
        dying = {name: ["die_while_saving", name, wait]}
        results |= launch("resume.py", 2, root, json.dumps(dying), flags=["--max-restarts", 5])
    last = {**resumptions(4), "elsewhere": ["own_state_elsewhere"]}
    return results | launch("resume.py", 4, root, json.dumps(last))


@pytest.mark.parametrize("name", SAVED)
def test_the_two_newest_saves_are_kept(cases, name):
    for first_load, kept_steps in cases[name]:
        assert first_load is None
        assert kept_steps == [1, 2]


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_ends_with_the_uninterrupted_weights(cases, name):
    for position, steps, distance in cases[name]:
        assert (position, steps) == ([2, 0], 2)
        assert distance < 1e-6


@pytest.mark.parametrize("name", KILLED)
def test_a_kill_at_any_write_leaves_a_whole_checkpoint(cases, root, name):
    # Four kills come before the manifest is written, and the fifth while the old save is being removed.
    assert (root / f"{name}.attempts").read_text().split() == ["1"] * 5 + ["2"]
    assert cases[name] == [[1, 2], [1, 2]], "what the first four kills left has been removed"


def test_each_rank_gets_back_its_extra_its_random_state_and_the_loss_scale(cases):
    for number, rank in enumerate(cases["own"]):
        assert rank["extra"] == {"rank": number}
        assert rank["draws"][0] == rank["draws"][1]
        assert rank["norms"][0] == pytest.approx(rank["norms"][1], rel=1e-3)
    assert cases["own"][0]["draws"] != cases["own"][1]["draws"]


def test_extras_that_differ_need_a_merge_in_another_world(cases):
    for rank in cases["elsewhere"]:
        assert "pass merge=" in rank["refusal"]
        assert rank["merged"] == [{"rank": 0}, {"rank": 1}]
    assert len({draw for rank in cases["elsewhere"] for draw in rank["draws"]}) == 12


def test_what_cannot_be_saved_or_restored_is_refused_on_every_rank(cases):
    for rank in cases["refusals"]:
        assert {words: message for words, message in rank.items() if words not in (message or "")} == {}
