"""The Engine on real ranks, against plain PyTorch in one process. Two launches run every case."""

import signal
import tarfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.framework
PARAMETERS = 713  # those that are trained


def layout(stage, offload="none", pipeline=1, **keywords):
    return {"parallel": {"zero_stage": stage, "offload": offload, "pipeline_stage": pipeline}, **keywords}


ON_TWO = {
    "stage 0": layout(0),
    "stage 1": layout(1),
    "stage 2": layout(2),
    "stage 3": layout(3),
    "stage 1, cpu": layout(1, "cpu"),
    "stage 2, cpu": layout(2, "cpu"),
    "stage 3, cpu": layout(3, "cpu"),
    "stage 3, factory, recompute": layout(3, factory=True, recompute=True),
    "stage 2, sgd, no clipping": layout(2, optimizer="sgd", gradient_clipping=None),
    "pipeline": layout(0, pipeline=2),
    "pipeline, stage 1, factory": layout(1, pipeline=2, factory=True),
    "pipeline, stage 1, cpu": layout(1, "cpu", pipeline=2),
    "stage 3, by shape": layout(3, optimizer="by_shape"),
    "stage 3, tried": layout(3, tried=True),
    "pipeline, factory, tried": layout(0, pipeline=2, factory=True, tried=True),
    **{f"own loop, stage {stage}": layout(stage, is_own_loop=True) for stage in range(4)},
    "own loop, stage 2, cpu": layout(2, "cpu", is_own_loop=True),
}
ON_FOUR = {
    "stage 3 on four": layout(3, factory=True),
    "pipeline x data": layout(0, pipeline=2),
    "pipeline x data, stage 1": layout(1, pipeline=2),
    "four stages, stage 1": layout(1, pipeline=4, batch={"global_size": 16}),
}
IN_FP32 = {"config": {"data_types": {"grad_accum_dtype": "fp32"}}}
FP16 = {"precision": "fp16", "deepspeed": {"config": {"fp16": {"loss_scale": 256}}}}
HALF = {
    **{f"bf16, stage {stage}": layout(stage, precision="bf16") for stage in (0, 2, 3)},
    "bf16, stage 1, fp32 gradients": layout(1, precision="bf16", deepspeed=IN_FP32),
    "bf16, pipeline": layout(0, pipeline=2, precision="bf16"),
    **{f"fp16, stage {stage}": layout(stage, **FP16) for stage in (0, 2, 3)},
    "fp16, pipeline": layout(0, pipeline=2, **FP16),
}
SAVED = [
    "stage 0",
    "stage 1",
    "stage 2",
    "stage 3",
    "stage 2, cpu",
    "stage 3, cpu",
    "pipeline",
    "pipeline, stage 1, factory",
]
#: Its matrices are sharded as a real model's are, at places that are not the ends of rows.
ZERO_3 = layout(3, deepspeed={"config": {"zero_optimization": {"stage3_param_persistence_threshold": 10}}})
FSDP2 = {"backend": "torch", "parallel": {"zero_stage": 3}}
#: The layout that saves on two ranks, and the one on another backend that resumes on two and on four.
ACROSS = {
    "FSDP2 as ZeRO-3": (FSDP2, ZERO_3),
    "ZeRO-3 as FSDP2": (ZERO_3, FSDP2),
    "ZeRO-2 as DDP": (layout(2, "cpu"), {"backend": "torch"}),
    "FSDP2 as a pipeline": (FSDP2, layout(1, pipeline=2)),
}
SGD = layout(2, optimizer="sgd")
JSON = {
    **dict.fromkeys(["train_batch_size", "gradient_accumulation_steps", "gradient_clipping"], "auto"),
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.4, "warmup_num_steps": 4, "warmup_type": "linear"}},
}
#: A save, and the other layout that resumes it.
MOVED = {
    "stage 2 as stage 3": ("stage 2", layout(3)),
    "stage 3 as a pipeline": ("stage 3", layout(1, pipeline=2)),
    "a pipeline as stage 0": ("pipeline", layout(0)),
    "with other settings": ("stage 1", layout(2, "cpu", gradient_clipping=None)),
}
#: The checkpoints that scripts/write_version_1.py wrote with the first release, without DeepSpeed's recovery scripts.
#: scripts/write_version_2.py wrote the same ones with the second release.
STORED = {"stage-0": layout(0), "stage-2": layout(2), "stage-3": layout(3), "pipeline": layout(1, pipeline=2)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """DeepSpeed would read this name as a pattern."""
    folder = tmp_path_factory.mktemp("checkpoints") / "run [1]+"
    for version in (1, 2):
        with tarfile.open(Path(__file__).with_name(f"version_{version}.tar.xz")) as archive:
            archive.extractall(folder / f"version {version}")
    return folder


@pytest.fixture(scope="module")
def two(launch, folder):
    def at(name):
        return {"path": str(folder / name)}

    cases = {name: ["train", keywords] for name, keywords in (ON_TWO | HALF).items()}
    others = {"sgd": SGD, "adagrad": layout(0, pipeline=2, optimizer="by_shape")}
    for name, keywords in ({name: ON_TWO[name] for name in SAVED} | others).items():
        cases[f"save {name}"] = ["save", keywords | at(name)]
        cases[f"resume {name}"] = ["resume", keywords | at(name) | {"is_used": True}]
    for name, (saved, keywords) in MOVED.items():
        cases[f"resume {name}"] = ["resume", keywords | at(saved)]
    for name, (saving, resuming) in ACROSS.items():
        cases[f"save {name}"] = ["save", saving | at(name) | {"in_background": True}]
        cases[f"resume {name}"] = ["resume", resuming | at(name)]
    cases["only the model"] = ["start_from_the_weights", ZERO_3 | at("stage 2")]
    cases["loss scale"] = ["loss_scale_across_backends", at("loss scale")]
    cases["own state"] = ["an_optimizers_own_state", at("own state")]
    cases["changed decay"] = ["a_changed_decay", at("changed decay")]
    cases["not finite"] = ["refusal", {"action": "weights_that_are_not_finite"} | at("not finite")]
    for name, keywords in STORED.items():
        cases[f"version 1, {name}"] = ["resume", keywords | at(f"version 1/{name}")]
        cases[f"version 2, {name}"] = ["finish_the_epoch", keywords | at(f"version 2/{name}")]
    cases["another model"] = ["refusal", {"action": "resume"} | layout(3, hidden=12) | at("stage 3")]
    for rank, stage in enumerate((2, 3)):
        cases[f"full disk {rank}"] = ["fail_to_write", layout(stage, rank=rank) | at(f"full {rank}")]
    cases["timeouts"] = ["timeouts", {}]
    too_large = {"precision": "fp16", "deepspeed": {"config": {"fp16": {"initial_scale_power": 30}}}}
    cases["overflow"] = ["train", layout(3, **too_large)]
    cases["json"] = ["from_json", {"config": JSON}]
    cases["tensor"] = ["refusal", {"action": "train", "parallel": {"model_parallel": 2}}]
    cases["adafactor"] = ["refusal", {"action": "train"} | layout(1, optimizer="adafactor")]
    zenflow = {"config": {"zero_optimization": {"zenflow": {}}}}
    cases["zenflow"] = ["refusal", {"action": "train"} | layout(2, deepspeed=zenflow)]
    return launch(2, cases)


@pytest.fixture(scope="module")
def four(launch, folder, two):
    cases = {name: ["train", keywords] for name, keywords in ON_FOUR.items()}
    cases |= {f"resume {name}": ["resume", ON_TWO[name] | {"path": str(folder / name)}] for name in SAVED}
    for name, keywords in STORED.items():
        cases[f"version 1, {name}"] = ["resume", keywords | {"path": str(folder / "version 1" / name)}]
        cases[f"version 2, {name}"] = ["finish_the_epoch", keywords | {"path": str(folder / "version 2" / name)}]
    for name, (_, resuming) in ACROSS.items():
        cases[f"resume {name}"] = ["resume", resuming | {"path": str(folder / name)}]
    cases["resume sgd"] = ["resume", {"path": str(folder / "sgd")} | SGD]
    killed = layout(3, path=str(folder / "killed"))
    launch(2, {"killed": ["die_while_saving", killed]}, code=128 + signal.SIGKILL)
    assert len(list((folder / "killed").glob("save-*"))) == 2, "the kill did not interrupt a save"
    return launch(4, cases | {"resume killed": ["resume", killed]})


def assert_same_training(ranks):
    assert ranks[0]["distance"] < 1e-6
    assert [rank["distance"] for rank in ranks[1:]] == [0] * len(ranks[1:]), "only the main rank gets the weights"
    for rank in ranks:
        ours, plain = rank["log"]
        assert min(plain[1::2]) > 0.5, "the clipping never acted"
        assert ours == pytest.approx(plain, rel=1e-5)
        assert rank["evaluation"][0] == pytest.approx(rank["evaluation"][1], rel=1e-5)
        assert all(deepspeeds == layouts for deepspeeds, layouts in rank["groups"])


@pytest.mark.parametrize("name", ON_TWO)
def test_two_ranks_train_as_one_process(two, name):
    assert_same_training(two[name])


@pytest.mark.parametrize("name", ON_FOUR)
def test_four_ranks_train_as_one_process(four, name):
    assert_same_training(four[name])


def test_state_is_really_sharded(two, four):
    assert all(rank["moments"] == PARAMETERS for rank in two["stage 0"])
    for name in ("stage 1", "stage 2", "stage 3"):
        assert [rank["moments"] for rank in two[name]] == pytest.approx([PARAMETERS / 2] * 2, abs=8)
    matrix = 11 * 8  # of the first block
    assert {rank["held"] for rank in two["stage 2"]} == {matrix}
    assert {rank["held"] for rank in two["stage 3"]} == {matrix // 2}
    assert {rank["held"] for rank in four["stage 3 on four"]} == {matrix // 4}
    first_stage = four["pipeline x data"][:2]
    last_stage = four["pipeline x data"][2:]
    assert {rank["held"] for rank in first_stage} == {matrix}
    assert {rank["held"] for rank in last_stage} == {0}


def test_offload_and_recompute_take_effect(two):
    assert {name for name in ON_TWO if two[name][0]["is_offloaded"]} == {name for name in ON_TWO if "cpu" in name}
    micro_batches = 2
    assert two["stage 3"][0]["calls"] == micro_batches
    assert two["stage 3, factory, recompute"][0]["calls"] == 2 * micro_batches


@pytest.mark.parametrize("name", HALF)
def test_half_precision_stays_near_fp32(two, name):
    main = two[name][0]
    assert main["dtype"] == {"bf16": "torch.bfloat16", "fp16": "torch.float16"}[name[:4]]
    assert main["log"][0] == pytest.approx(main["log"][1], rel=0.02)
    assert 1e-6 < main["distance"] < 0.01


def test_an_overflow_is_reported_as_an_infinite_norm(two):
    assert two["overflow"][0]["log"][0][1::2] == [float("inf")] * 4


@pytest.mark.parametrize("name", [*SAVED, "sgd", "adagrad", *MOVED, *ACROSS])
def test_resuming_gives_the_uninterrupted_weights(two, name):
    assert two[f"resume {name}"][0] == {"distance": pytest.approx(0, abs=1e-6), "steps": 4}


@pytest.mark.parametrize("name", [*SAVED, "sgd", "killed", *ACROSS])
def test_two_ranks_resume_on_four(four, name):
    assert four[f"resume {name}"][0] == {"distance": pytest.approx(0, abs=1e-6), "steps": 4}


@pytest.mark.parametrize("name", STORED)
def test_the_first_releases_checkpoints_train_on_exactly(two, four, name):
    for results in (two, four):
        assert results[f"version 1, {name}"][0] == {"distance": pytest.approx(0, abs=1e-6), "steps": 4}


@pytest.mark.parametrize("name", STORED)
def test_the_second_releases_checkpoints_finish_their_epoch_exactly(two, four, name):
    for results in (two, four):
        assert results[f"version 2, {name}"][0] == {"distance": pytest.approx(0, abs=1e-6), "steps": 4, "saved on": 2}


def test_only_the_model_starts_a_new_run(two):
    assert two["only the model"][0] == {"distance": pytest.approx(0, abs=1e-6), "steps": 1}


def test_the_loss_scale_goes_to_another_backend_and_back(two):
    assert two["loss scale"][0] == {"saved": 2**9, "after the round trip": 2**9}


def test_what_an_optimizer_adds_to_its_state_dict_is_restored(two):
    assert two["own state"][0] < 1e-6


def test_a_decay_that_the_script_has_changed_is_applied(two):
    assert two["changed decay"][0] == 0.3


def test_weights_that_are_not_finite_do_not_replace_a_good_save(two):
    for message in two["not finite"]:
        assert "0.weight is no longer finite" in message


def test_another_model_is_refused_on_every_rank(two):
    assert all("blocks.0.up.weight has the shape [11, 8] in it" in message for message in two["another model"])


@pytest.mark.parametrize("rank", [0, 1])
def test_one_ranks_full_disk_is_raised_on_every_rank_and_training_goes_on(two, rank):
    for message, distance in two[f"full disk {rank}"]:
        assert "the disk is full" in message
        assert distance < 1e-6


def test_deepspeeds_own_groups_have_the_collective_timeout(two):
    for timeouts in two["timeouts"]:
        assert len(timeouts) > 4
        assert set(timeouts) == {321}


def test_a_trainers_json_file_drives_the_engine(two):
    rates, (warning,) = two["json"][0]
    assert rates == pytest.approx([0.0, 0.1, 0.2])
    assert "deepspeed.config.optimizer is not applied" in warning


def test_the_engine_refuses_by_name(two):
    assert "parallel.model_parallel" in two["tensor"][0]
    assert "a flat slice of the parameters" in two["adafactor"][0]
    assert "deepspeed.config.zero_optimization.zenflow" in two["zenflow"][0]


def test_nvme_trains_through_swap_files_and_refuses_to_resume(launch, nvme_path, tmp_path):
    keywords = layout(3, "nvme", hidden=70_000, deepspeed={"nvme_path": str(nvme_path)})
    saved = keywords | {"path": str(tmp_path)}
    cases = {"train": ["train", keywords], "save": ["save", saved], "resume": ["refusal", {"action": "resume"} | saved]}
    cases["only the model"] = ["start_from_the_weights", saved]
    cases["resume on cpu"] = ["refusal", {"action": "resume"} | layout(3, hidden=70_000, path=str(tmp_path))]
    config = {"parallel": keywords["parallel"], "deepspeed": keywords["deepspeed"]}
    for habit in ("clamp", "thaw"):
        cases[habit] = ["refusal", {"action": "one_habit", "config": config, "habit": habit}]
    cases["unused"] = ["one_habit", {"config": config, "habit": "an_unused_expert"}]
    cases["bf16"] = ["train", keywords | {"precision": "bf16"}]
    results = launch(2, cases)
    assert_same_training(results["train"])
    assert results["train"][0]["swap_files"] == ["float32params", "optimizer"]
    assert "has only the weights" in results["save"][0][0]
    assert results["only the model"][0]["distance"] < 1e-6
    assert all("only='model'" in message for message in results["resume on cpu"])
    assert all("NVMe" in message for message in results["resume"])
    assert all("8.weight was changed in place" in message for message in results["clamp"])
    assert all("2.weight was thawed" in message for message in results["thaw"])
    assert results["unused"][0] < 1e-6
    assert results["bf16"][0]["distance"] < 0.01
