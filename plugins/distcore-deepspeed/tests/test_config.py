"""The dict that a distcore config gives, and what is refused. No framework is needed."""

import json
import os

import pytest

import distcore
import distcore_deepspeed


def describe(**config):
    return distcore.get_strategy("deepspeed", config).describe()


def findings(**config):
    return [(finding.severity, finding.code, finding.key) for finding in distcore.check(config, "deepspeed")]


@pytest.mark.parametrize(
    ("preset", "stage", "optimizer", "parameters"),
    [
        ("deepspeed", 2, None, None),
        ("deepspeed_stage_1", 1, None, None),
        ("deepspeed_stage_2", 2, None, None),
        ("deepspeed_stage_2_offload", 2, "cpu", None),
        ("deepspeed_stage_3", 3, None, None),
        ("deepspeed_stage_3_offload", 3, "cpu", "cpu"),
        ("deepspeed_stage_3_offload_nvme", 3, "nvme", "nvme"),
    ],
)
def test_presets(preset, stage, optimizer, parameters):
    config = describe(strategy=preset)
    zero = config["zero_optimization"]
    devices = [zero.get(block, {}).get("device") for block in ("offload_optimizer", "offload_param")]
    assert [zero["stage"], *devices] == [stage, optimizer, parameters]
    assert config["gradient_clipping"] == 0
    assert config.get("zero_force_ds_cpu_optimizer") is (False if optimizer else None)


def test_a_pipelines_micro_batches_are_deepspeeds_accumulation():
    parallel = {"pipeline_stage": 2, "micro_batch_num": 4, "data_parallel": 2}
    config = describe(parallel=parallel, batch={"global_size": 48, "micro_size": 2})
    assert (config["train_batch_size"], config["gradient_accumulation_steps"]) == (48, 12)


def test_tuning_one_offload_block_keeps_the_presets_devices():
    section = {"nvme_path": "/fast", "config": {"zero_optimization": {"offload_param": {"buffer_size": 5}}}}
    zero = describe(strategy="deepspeed_stage_3_offload_nvme", deepspeed=section)["zero_optimization"]
    assert zero["offload_param"] == {"device": "nvme", "nvme_path": "/fast", "buffer_size": 5}
    assert zero["offload_optimizer"] == {"device": "nvme", "nvme_path": "/fast"}


def test_a_reference_is_expanded_only_in_native(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/fast")
    config = {"strategy": "deepspeed_stage_3_offload_nvme", "deepspeed": {"nvme_path": "${env:SCRATCH}/swap"}}
    strategy = distcore.get_strategy("deepspeed", config)
    assert strategy.describe()["zero_optimization"]["offload_param"]["nvme_path"] == "${env:SCRATCH}/swap"
    assert strategy.native["zero_optimization"]["offload_param"]["nvme_path"] == "/fast/swap"


def test_changing_a_dict_changes_no_later_one():
    strategy = distcore.get_strategy("deepspeed", {"deepspeed": {"config": {"wandb": {"project": "a"}}}})
    strategy.native["wandb"]["project"] = "b"
    assert strategy.describe()["wandb"] == {"project": "a"}


@pytest.mark.parametrize("stage", [2, 3])
def test_a_pipeline_is_offered_stage_1(stage):
    (finding,) = distcore.check({"parallel": {"pipeline_stage": 2, "zero_stage": stage}}, "deepspeed")
    assert finding.severity == "error"
    assert "stage 1" in finding.hint


@pytest.mark.parametrize(
    ("parallel", "key"),
    [
        ({"offload": "cpu"}, "offload"),
        ({"offload": "nvme", "zero_stage": 2}, "offload"),
        ({"zero_stage": 3, "data_parallel": 4, "shard_size": 2}, "shard_size"),
        ({"zero_stage": 3, "data_parallel": 4, "shard_size": 1}, "shard_size"),
        ({"expert_parallel": 2}, "expert_parallel"),
    ],
)
def test_layouts_that_deepspeed_lacks_are_refused(parallel, key):
    assert [(severity, at) for severity, _, at in findings(parallel=parallel)] == [("error", f"parallel.{key}")]


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"zero_optimization": {"stage": 3}}, "zero_optimization.stage"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, "zero_optimization.offload_optimizer"),
        ({"train_micro_batch_size_per_gpu": 3}, "train_micro_batch_size_per_gpu"),
        ({"gradient_clipping": 1}, "gradient_clipping"),
        ({"bf16": {"enabled": True}}, "bf16.enabled"),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, "torch_autocast.dtype"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel.autotp_size"),
    ],
)
def test_deepspeeds_own_keys_cannot_contradict_the_plan(config, key):
    found = findings(strategy="deepspeed_stage_2", deepspeed={"config": config})
    assert found == [("error", "conflicting-keys", f"deepspeed.config.{key}")]


def test_they_may_repeat_it():
    config = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}, "fp16": {"enabled": False}}
    assert findings(strategy="deepspeed_stage_2", precision="bf16", deepspeed={"config": config}) == []


def test_an_unused_nvme_path_is_reported():
    assert findings(deepspeed={"nvme_path": "/fast"}) == [("warning", "unused-setting", "deepspeed.nvme_path")]


def test_resuming_is_refused_only_with_nvme():
    distcore_deepspeed.refuse_unsafe_resume(describe(strategy="deepspeed_stage_3_offload"))
    with pytest.raises(distcore.ConfigError, match="optimizer's state"):
        distcore_deepspeed.refuse_unsafe_resume(describe(strategy="deepspeed_stage_3_offload_nvme"))


def test_run_exports_what_deepspeeds_launcher_does(cli, tmp_path):
    script = tmp_path / "show.py"
    script.write_text("import json, os, sys\njson.dump(dict(os.environ), open(sys.argv[1] + os.environ['RANK'], 'w'))")
    cli("run", "--backend", "deepspeed", "--accelerator", "cpu", "-n", 2, script, f"{tmp_path}{os.sep}")
    variables = json.loads((tmp_path / "1").read_text())
    names = ("CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE", "DS_ACCELERATOR")
    assert [variables[name] for name in names] == ["0", "1", "2", "cpu"]
    assert distcore.get_environment(environ=variables).name == "distcore"


@pytest.mark.parametrize(("preset", "stage"), [("ddp", 0), ("zero1", 1), ("fsdp", 3), ("fsdp2", 3)])
def test_the_presets_of_all_backends_choose_a_stage(preset, stage):
    assert describe(strategy=preset)["zero_optimization"]["stage"] == stage


def test_compiling_is_refused():
    assert ("error", "unsupported-setting", "torch.compile") in findings(torch={"compile": True})
    assert ("error", "unsupported-setting", "torch.compile") not in findings(torch={"compile": False})


def test_a_key_in_the_wrong_block_is_told_where_it_belongs():
    config = {"offload_optimizer": {"device": "cpu"}, "zero_optimization": {"steps_per_print": 1}}
    hints = {finding.hint for finding in distcore.check({"deepspeed": {"config": config}}, "deepspeed")}
    assert hints == {"move it into zero_optimization", "move it to the top level"}


def test_credentials_reach_deepspeed_and_are_never_printed(cli, tmp_path):
    file = tmp_path / "ds.json"
    file.write_text(json.dumps({"train_batch_size": 8, "comet": {"enabled": True, "api_key": "hunter2"}}))
    for flags in ((), ("--json",)):
        done = cli("check", *flags, file)
        assert "hunter2" not in done.stdout + done.stderr
    assert "********" in done.stdout
    strategy = distcore.get_strategy(config=file)
    assert "hunter2" not in repr((strategy.describe(), strategy.plan.options, strategy.plan))
    assert strategy.native["comet"]["api_key"] == "hunter2"


@pytest.mark.parametrize("key", ["hunter2", "${env:COMET_KEY}"])
def test_only_a_reference_to_a_credential_is_submitted(cli, tmp_path, key):
    pytest.importorskip("distcore_slurm")
    file = tmp_path / "ds.json"
    script = tmp_path / "train.py"
    file.write_text(json.dumps({"train_batch_size": 8, "comet": {"api_key": key}}))
    script.touch()
    done = cli("submit", "--to", "slurm", "--dry-run", "-c", file, script, code=None)
    assert "hunter2" not in done.stdout + done.stderr
    assert "COMET_KEY" in done.stdout if key.startswith("$") else done.returncode and "comet.api_key" in done.stderr


@pytest.mark.parametrize("key", ["model_parallel", "context_parallel"])
def test_a_layout_that_the_scripts_engine_would_refuse_starts_no_rank(cli, tmp_path, key):
    script = tmp_path / "train.py"
    script.write_text("open('started', 'w')\nengine = strategy.engine(model)\n")
    done = cli("run", "-n", 2, "--backend", "deepspeed", f"--set=parallel.{key}=2", script, code=1, cwd=tmp_path)
    assert f"Engine cannot apply {key}" in done.stderr
    assert not (tmp_path / "started").exists()
