"""DeepSpeed's JSON files as configs. No framework is needed."""

import json

import pytest

import distcore

pytestmark = pytest.mark.filterwarnings("ignore::distcore.DistcoreWarning")
BASE = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0}


def read(**keys):
    return distcore.get_strategy(config=BASE | keys)


def findings(**keys):
    return [
        (finding.severity, finding.code, finding.key.removeprefix("deepspeed.config."))
        for finding in distcore.check(BASE | keys)
    ]


def leaves(data, path=()):
    for name, value in data.items():
        yield from leaves(value, (*path, name)) if isinstance(value, dict) and value else [((*path, name), value)]


def test_settings_become_the_plan():
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    keys = {"fp16": {"enabled": True}, "zero_optimization": zero, "gradient_clipping": 0.5}
    plan = read(train_batch_size=64, gradient_accumulation_steps=4, **keys).plan
    assert (plan.backend, plan.world_size, plan.world_source) == ("deepspeed", 8, "batch")
    assert (plan.parallel.zero_stage, plan.parallel.offload, plan.precision) == (2, "cpu", "fp16")
    assert plan.gradient_clipping == 0.5


def test_flags_override_the_file(cli, tmp_path):
    file = tmp_path / "ds.json"
    file.write_text(json.dumps(BASE | {"fp16": {"enabled": True, "hysteresis": 3}, "zero_optimization": {"stage": 1}}))
    flags = ("--set", "precision=bf16", "--set", "parallel.zero_stage=3", "-n", 4)
    native = json.loads(cli("check", "--json", *flags, file).stdout)["native"]
    assert (native["fp16"], native["bf16"]) == ({"enabled": False, "hysteresis": 3}, {"enabled": True})
    assert (native["zero_optimization"]["stage"], native["train_batch_size"]) == (3, 8)


def test_a_file_without_clipping_clips_as_deepspeed_does_and_is_told_so():
    (finding,) = distcore.check({"train_batch_size": 4})
    assert (finding.severity, finding.code) == ("warning", "default-clipping")
    assert distcore.get_strategy(config={"train_batch_size": 4}).describe()["gradient_clipping"] == 1.0
    assert read().plan.gradient_clipping is read(gradient_clipping=None).plan.gradient_clipping is None


def test_auto_values_are_kept_and_listed_in_one_warning():
    keys = {"train_batch_size": "auto", "gradient_accumulation_steps": "auto", "gradient_clipping": "auto"}
    keys |= {"bf16": {"enabled": "auto"}, "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    (finding,) = distcore.check(BASE | keys)
    assert finding.severity == "warning"
    assert all(".".join(path) in finding.message for path, value in leaves(keys) if value == "auto")
    assert read(**keys).describe() == BASE | keys | {"zero_optimization": {"stage": 0}}


def test_only_the_blocks_that_a_file_names_are_offloaded():
    zero = {"stage": 3, "offload_param": {"device": "cpu"}}
    assert read(zero_optimization=zero).describe()["zero_optimization"] == zero


@pytest.mark.parametrize(
    ("zero", "stage", "offload", "is_warned"),
    [
        (True, 1, "none", False),
        ({"stage": 2, "cpu_offload": True}, 2, "cpu", False),
        ({"stage": 3, "offload_optimizer": {"device": "none"}}, 3, "none", False),
        ({"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "nvme"}}, 3, "nvme", False),
        ({"stage": 2, "offload_param": {"device": "cpu"}}, 2, "none", True),
        ({"stage": 2, "offload_optimizer": {"device": "nvme"}}, 2, "cpu", True),
        ({"offload_optimizer": {"device": "cpu"}}, 0, "none", True),
    ],
)
def test_offload_resolves_as_in_deepspeed(zero, stage, offload, is_warned):
    parallel = read(zero_optimization=zero).plan.parallel
    assert (parallel.zero_stage, parallel.offload) == (stage, offload)
    assert [code for _, code, _ in findings(zero_optimization=zero)] == ["unused-setting"] * is_warned


def test_other_spellings_of_precision():
    old = read(bfloat16={"enabled": True})
    assert (old.plan.precision, old.describe()["bfloat16"], "bf16" in old.describe()) == (
        "bf16",
        {"enabled": True},
        False,
    )
    autocast = read(torch_autocast={"enabled": True, "dtype": "bfloat16"})
    assert (autocast.plan.precision, "bf16" in autocast.describe()) == ("bf16", False)


@pytest.mark.parametrize(
    ("keys", "total", "degrees"),
    [
        ({"tensor_parallel": {"autotp_size": 2}}, 32, {"model_parallel": 2, "data_parallel": 2}),
        ({"sequence_parallel_size": 2}, 16, {"context_parallel": 2, "data_parallel": 2}),
        ({"pipeline": {"stages": 2}}, 16, {"pipeline_stage": 2, "micro_batch_num": 4, "data_parallel": 2}),
    ],
)
def test_degrees(keys, total, degrees):
    keys = keys | {"train_batch_size": total, "gradient_accumulation_steps": 4}
    strategy = read(**keys)
    assert (strategy.plan.world_size, strategy.plan.batch.global_size) == (4, 16)
    assert {name: getattr(strategy.plan.parallel, name) for name in degrees} == degrees
    assert strategy.describe().items() >= keys.items()


def test_text_is_read_as_what_it_spells():
    keys = {"wall_clock_breakdown": "no", "bf16": {"enabled": "True"}, "wandb": {"enabled": "false", "group": "7"}}
    keys |= {"zero_optimization": {"stage": "2", "reduce_bucket_size": "5e8"}, "optimizer": {"params": {"lr": "1e-4"}}}
    config = read(**keys).describe()
    assert config["wall_clock_breakdown"] is False
    assert (config["bf16"], config["wandb"]) == ({"enabled": True}, {"enabled": False, "group": "7"})
    assert config["zero_optimization"] == {"stage": 2, "reduce_bucket_size": 500_000_000}
    assert config["optimizer"] == {"params": {"lr": 1e-4}}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"steps_per_prnt": 5}, ("warning", "unknown-key", "steps_per_prnt")),
        ({"aio": {"thread_count": 1}}, ("warning", "unknown-key", "aio.thread_count")),
        ({"amp": {"enabled": False}}, ("warning", "removed-feature", "amp")),
        ({"optimizer": {"type": "OneBitAdam"}}, ("warning", "removed-feature", "optimizer.type")),
        ({"optimizer": {"type": "Adamm"}}, ("warning", "invalid-value", "optimizer.type")),
        ({"optimizer": {"params": {}}}, ("warning", "missing-key", "optimizer.type")),
        ({"zero_optimization": {"stag": 2}}, ("error", "unknown-key", "zero_optimization.stag")),
        ({"zero_optimization": {"stage": 4}}, ("error", "invalid-value", "zero_optimization.stage")),
        ({"fp16": True}, ("error", "invalid-value", "fp16")),
        ({"gradient_accumulation_steps": 0}, ("error", "invalid-value", "gradient_accumulation_steps")),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, ("error", "conflicting-keys", "bf16.enabled")),
        (
            {"train_batch_size": 6, "tensor_parallel": {"autotp_size": 4}},
            ("error", "batch-mismatch", "train_batch_size"),
        ),
    ],
)
def test_findings(keys, expected):
    assert findings(**keys) == [expected]


def test_an_unknown_key_is_kept():
    assert read(my_notes={"a": [1]}).describe()["my_notes"] == {"a": [1]}


def test_findings_come_together_with_their_lines(tmp_path):
    lines = ['{"train_batch_size": 9,', '"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0,']
    lines += ['"pipeline": {"stages": 2},', '"zero_optimization": {', '"stage": 2,', '"overlap_com": true}}']
    (tmp_path / "ds.json").write_text("\n".join(lines))
    found = {finding.code: finding.line for finding in distcore.check(tmp_path / "ds.json")}
    assert found == {"batch-mismatch": 1, "conflicting-keys": 5, "unknown-key": 6}


def test_a_training_scripts_own_arguments_are_not_claimed(tmp_path):
    arguments = {"gradient_accumulation_steps": 2, "learning_rate": 1e-4, "output_dir": "out", "model_name": "gpt2"}
    (tmp_path / "arguments.json").write_text(json.dumps(arguments))
    assert [finding.code for finding in distcore.check(tmp_path / "arguments.json")] == ["unrecognised-format"]


def test_deepspeeds_examples_pass_and_lose_no_key(test_data):
    files = sorted((test_data / "configs" / "deepspeed").iterdir())
    assert len(files) > 40
    for file in files:
        errors = [finding for finding in distcore.check(file) if finding.severity == "error"]
        if "TEMPLATE" in file.name:
            assert [(finding.code, bool(finding.line)) for finding in errors] == [("syntax", True)], file
            continue
        assert errors == []
        ours = dict(leaves(distcore.get_strategy(config=file).describe()))
        assert ours.items() >= dict(leaves(json.loads(file.read_text()))).items(), file
