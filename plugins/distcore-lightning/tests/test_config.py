"""Presets, findings and descriptions, which need no framework."""

import json
import subprocess
import sys

import pytest

import distcore
import distcore_deepspeed
from distcore.testing import StrategySuite
from distcore_lightning import LightningStrategy

FOUR = {"resources.procs_per_node": 4}


class TestContract(StrategySuite):
    name = "lightning"
    applied_elsewhere = ("batch.global_size", "batch.micro_size")  # by the script's loader, or by Engine.batches()
    test_rank_order_matches_the_layout = None  # test_training.py trains FSDP2 with tensor parallelism on four ranks


def describe(config):
    return distcore.get_strategy("lightning", config).describe()


def findings(config):
    return [(finding.severity, finding.code, finding.key) for finding in distcore.check(config, "lightning")]


@pytest.mark.parametrize("nothing", [None, "none", "None", "auto"])
@pytest.mark.parametrize(
    ("resources", "expected"), [({}, "single_device"), ({"procs_per_node": 2}, "ddp"), ({"nodes": 2}, "ddp")]
)
def test_without_a_preset_the_devices_decide(nothing, resources, expected):
    assert describe({"strategy": nothing, "resources": resources})["strategy"] == expected


@pytest.mark.parametrize("preset", sorted(LightningStrategy.presets.keys() - {"auto"}))
def test_a_named_preset_is_kept_on_one_device(preset):
    assert findings({"strategy": preset}) == []
    assert describe({"strategy": preset})["strategy"] == preset


def test_the_deepspeed_presets_mean_what_they_do_in_that_backend():
    ours = {name: keys for name, keys in LightningStrategy.presets.items() if name.startswith("deepspeed")}
    assert ours == {name: distcore_deepspeed.PRESETS[name] for name in ours}


@pytest.mark.parametrize("preset", [name for name in LightningStrategy.presets if name.startswith("deepspeed_")])
def test_stage_and_offload_choose_the_same_as_the_preset(preset):
    description = describe(dict(LightningStrategy.presets[preset]))
    assert description == describe({"strategy": preset})
    assert description["config"]["gradient_clipping"] == 0
    assert description["config"].get("zero_force_ds_cpu_optimizer") is (False if "offload" in preset else None)


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ({}, None),
        ({"global_size": 32}, None),
        ({"micro_size": 2}, None),
        ({"accumulation": 3}, 3),
        ({"global_size": 32, "micro_size": 2}, 4),
    ],
)
def test_accumulation_is_given_where_the_config_sets_or_implies_it(batch, expected):
    assert describe({**FOUR, "batch": batch}).get("accumulate_grad_batches") == expected


@pytest.mark.parametrize(
    ("precision", "expected"), [(None, None), ("fp32", "32-true"), ("bf16", "bf16-mixed"), ("fp16", "16-mixed")]
)
def test_precision_is_given_where_the_config_sets_it(precision, expected):
    assert describe({"precision": precision}).get("precision") == expected


@pytest.mark.parametrize(
    ("config", "code", "key"),
    [
        *(
            ({"strategy": name}, "unsupported-preset", "strategy")
            for name in ("fsdp_cpu_offload", "ddp_spawn", "xla", "dp")
        ),
        ({"strategy": "dpp"}, "unknown-preset", "strategy"),
        ({"resources.procs_per_node": -1}, "invalid-value", "resources.procs_per_node"),
        ({"resources.accelerator": "npu"}, "unsupported-setting", "resources.accelerator"),
        ({"resources.accelerator": "cpu", "precision": "fp16"}, "unsupported-setting", "precision"),
        ({"strategy": "deepspeed", "torch.compile": True}, "unsupported-setting", "torch.compile"),
        ({"strategy": "fsdp2", "precision": "fp16"}, "unsupported-setting", "precision"),
        ({"strategy": "ddp", "parallel.zero_stage": 2}, "preset-conflict", "parallel.zero_stage"),
        ({"strategy": "ddp", "parallel.model_parallel": 2}, "preset-conflict", "parallel.model_parallel"),
        ({"strategy": "deepspeed", "parallel.model_parallel": 2}, "preset-conflict", "parallel.model_parallel"),
        ({**FOUR, "strategy": "fsdp2", "parallel.shard_size": 2}, "unsupported-setting", "parallel.shard_size"),
        ({**FOUR, "strategy": "deepspeed", "parallel.shard_size": 2}, "unsupported-setting", "parallel.shard_size"),
        ({"parallel": {"model_parallel": 2, "zero_stage": 1}}, "unsupported-setting", "parallel.zero_stage"),
        ({**FOUR, "parallel": {"model_parallel": 2, "zero_stage": 0}}, "unsupported-setting", "parallel.zero_stage"),
        ({"parallel": {"model_parallel": 2, "offload": "cpu"}}, "unsupported-setting", "parallel.offload"),
        ({"parallel": {"zero_stage": 2, "offload": "nvme"}}, "conflicting-keys", "parallel.offload"),
    ],
)
def test_refusals_name_their_key(config, code, key):
    assert findings(config) == [("error", code, key)]


@pytest.mark.parametrize("node", [0, 1])
def test_a_nodes_first_process_knows_its_rank_before_it_starts_the_others(monkeypatch, node):
    monkeypatch.setenv("NODE_RANK", str(node))
    strategy = distcore.get_strategy("lightning", {"resources": {"nodes": 2, "procs_per_node": 4}})
    assert (strategy.is_main, strategy.data_rank, strategy.is_distributed) == (node == 0, 4 * node, True)


def test_a_typo_gets_a_suggestion():
    assert distcore.check({"strategy": "deepsped_stage_3"}, "lightning")[0].hint == "did you mean 'deepspeed_stage_3'?"


def test_sharding_that_tensor_parallel_brings_is_pointed_out():
    assert findings({**FOUR, "parallel.model_parallel": 2}) == [("warning", "implied-sharding", "parallel.zero_stage")]
    description = describe({**FOUR, "strategy": "fsdp2", "parallel.model_parallel": 2})
    assert (description["data_parallel_size"], description["tensor_parallel_size"]) == (2, 2)


def test_a_deepspeed_section_is_used_or_pointed_out():
    section = {"deepspeed": {"config": {"steps_per_print": 7}}}
    assert describe(section)["config"]["steps_per_print"] == 7
    assert findings({"strategy": "ddp", **section}) == [("warning", "unused-section", "deepspeed")]


def test_a_deepspeed_credential_is_not_described():
    assert "hunter2" not in json.dumps(describe({"deepspeed": {"config": {"comet": {"api_key": "hunter2"}}}}))


def test_a_json_for_hugging_faces_trainer_works_unless_its_optimizer_is_left_open(tmp_path):
    path = tmp_path / "team.json"
    automatic = dict.fromkeys(("train_batch_size", "gradient_clipping"), "auto")
    team = {**automatic, "bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}
    path.write_text(json.dumps(team))
    assert findings(path) == []
    assert '"auto"' not in json.dumps(describe(path)["config"])
    path.write_text(json.dumps({**team, "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}))
    assert findings(path) == [("error", "invalid-value", "deepspeed.config.optimizer.params.lr")]


def test_without_the_deepspeed_plugin_ddp_works_and_its_presets_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "distcore_deepspeed", None)
    assert describe(FOUR)["strategy"] == "ddp"
    for config in ({"strategy": "deepspeed_stage_2"}, {"parallel.zero_stage": 2}):
        (finding,) = distcore.check(config, "lightning")
        assert (finding.code, finding.key) == ("missing-plugin", *config)
        assert "pip install './plugins/distcore-deepspeed[framework]'" in finding.hint


def test_without_lightning_the_error_says_what_to_install():
    hide = "import sys; sys.modules.update(dict.fromkeys(['pytorch_lightning', 'lightning', 'lightning_fabric']))"
    script = f"{hide}; import distcore; distcore.get_strategy('lightning', {{}}).trainer_kwargs()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (
        "pip install . ./plugins/distcore-torch './plugins/distcore-lightning[framework]'"
        in done.stderr.splitlines()[-1]
    )
