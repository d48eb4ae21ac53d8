"""Real training on launched ranks, compared with one process of plain PyTorch."""

import os

import pytest

pytestmark = pytest.mark.framework

EXACT = 1e-6
DDP = "DDPStrategy"
DEEPSPEED = "DeepSpeedStrategy"
PARALLEL = "ModelParallelStrategy"
FAMILIES = {"ddp": DDP, "deepspeed_stage_2": DEEPSPEED, "deepspeed_stage_3": DEEPSPEED, "fsdp2": PARALLEL}


@pytest.fixture(scope="module")
def case(under_torchrun, by_case):
    return lambda name, error=None: by_case(under_torchrun, name, error)


def assert_exact(results, **expected):
    for result in results:
        assert result["difference"] < EXACT
        assert {key: result[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "cls", "expected"),
    [
        ("no preset", DDP, {}),
        ("auto", DDP, {}),
        ("ddp", DDP, {"find_unused": False}),
        ("ddp_find_unused_parameters_false", DDP, {"find_unused": False}),
        ("ddp_find_unused_parameters_true", DDP, {"find_unused": True}),
        ("ddp_notebook", DDP, {}),
        ("deepspeed", DEEPSPEED, {"zero": [2, None, None]}),
        ("deepspeed_stage_1", DEEPSPEED, {"zero": [1, None, None]}),
        ("deepspeed_stage_2", DEEPSPEED, {"zero": [2, None, None]}),
        ("deepspeed_stage_2_offload", DEEPSPEED, {"zero": [2, "cpu", None]}),
        ("deepspeed_stage_3", DEEPSPEED, {"zero": [3, None, None], "share": 0.5}),
        ("deepspeed_stage_3_offload", DEEPSPEED, {"zero": [3, "cpu", "cpu"], "share": 0.5}),
        ("stage 1 offload", DEEPSPEED, {"zero": [1, "cpu", None]}),
        ("fsdp", PARALLEL, {"share": 0.5}),
        ("fsdp2", PARALLEL, {"share": 0.5}),
        ("tensor parallel", PARALLEL, {"share": 0.5}),
    ],
)
def test_each_preset_ends_where_one_process_does(case, name, cls, expected):
    assert_exact(case(name), world=2, **expected)
    assert case(name)[0]["class"].endswith(cls)


def test_nothing_is_compiled_and_a_stale_lock_is_not_waited_for(case, extensions):
    assert_exact(case("deepspeed_stage_3_offload"))
    assert [path.name for path in extensions.rglob("*") if path.is_file()] == ["lock"]


@pytest.mark.parametrize("preset", FAMILIES)
class TestEachFamily:
    @pytest.mark.parametrize("way", ["accumulated", "native", "fabric"])
    def test_accumulation_and_clipping(self, case, preset, way):
        assert_exact(case(f"{way} {preset}"))

    def test_layers_made_in_configure_model(self, case, preset):
        assert_exact(case(f"late {preset}"))

    def test_bf16(self, case, preset):
        for result in case(f"bf16 {preset}"):
            assert result["dtypes"] == ["torch.bfloat16"]
            assert EXACT < result["difference"] < 1e-2

    def test_resuming_and_validating(self, case, preset):
        assert_exact(case(f"resume {preset}"))
        ours, plain = case(f"resume {preset}")[0]["losses"]
        assert ours == pytest.approx(plain, rel=1e-6)

    @pytest.mark.parametrize(("way", "package"), [("unified", "pytorch"), ("unified fabric", "fabric")])
    def test_the_other_import_name(self, case, preset, way, package):
        results = case(f"{way} {preset}")
        assert_exact(results)
        assert results[0]["class"].startswith(f"lightning.{package}.")
        assert results[0]["class"].endswith(FAMILIES[preset])


@pytest.mark.parametrize(
    "name", ["deepspeed_stage_1", "deepspeed_stage_2_offload", "deepspeed_stage_3_offload", "tensor parallel"]
)
def test_fabric_accumulates_and_clips_in_the_other_modes(case, name):
    assert_exact(case(f"fabric {name}"))


@pytest.mark.parametrize(
    "name",
    [
        *FAMILIES,
        *("deepspeed_stage_1", "deepspeed_stage_2_offload", "deepspeed_stage_3_offload", "stage 0", "overlap_comm"),
    ],
)
def test_accumulation_without_clipping_and_an_epochs_short_last_window(case, name):
    assert_exact(case(f"windows {name}"), steps=6)


@pytest.mark.parametrize("name", ["script shards all", "script shards one"])
def test_what_the_script_leaves_unsharded_is_sharded(case, name):
    assert_exact(case(name), share=0.5)


def test_tensor_parallel_that_splits_nothing_is_refused(case):
    case("nothing split", error="[nothing-split]")


def test_the_trainers_clipping_reaches_deepspeed(case):
    assert_exact(case("script clips"))


def test_lightnings_variable_does_not_replace_the_preset(case):
    results = case("config path")
    assert_exact(results, zero=[3, None, None])
    assert any("PL_DEEPSPEED_CONFIG_PATH is ignored" in warning for warning in results[0]["warnings"])


def test_a_deepspeed_json_is_a_config(case):
    assert_exact(case("json"), bucket=1000)


def test_a_script_may_enter_the_strategy(case):
    assert_exact(case("entered"), sum=3.0)


def test_a_launched_rank_starts_no_others(case):
    case("three devices", error="as torchrun launched it), but the script gives Lightning devices=3")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_to_one_rank_stops_all_at_the_same_step(case, name):
    for result in case(name):
        assert result == {"steps": 3, "afterwards": True}


def test_nvme_swaps_and_refuses_to_resume(job, by_case, require_programs, missing):
    require_programs("c++")
    if not os.path.exists("/usr/include/libaio.h"):
        missing("needs libaio's headers")
    ranks = job("nvme", "-m", "distcore", "run", "--preload", "pytorch_lightning", "-n", "2")
    results = by_case(ranks, "fit")
    assert_exact(results, share=0.5)
    assert results[0]["swapped"] == ["float32params", "optimizer"]
    by_case(ranks, "resume", error="[unsafe-resume]")


def test_nodes_of_different_sizes_with_ranks_dealt_out_in_turn(job, by_case):
    ranks = job("uneven")
    assert len(ranks) == 4
    assert_exact(by_case(ranks, "ddp"), world=4)
    assert_exact(by_case(ranks, "deepspeed"), world=4)
    assert_exact(by_case(ranks, "fsdp2 and tensor parallel"), share=0.25)
