import copy
import json
import math
from typing import ClassVar

import pytest
from ruamel.yaml import YAML

import distcore
from distcore.testing import FormatSuite

pytestmark = pytest.mark.filterwarnings("ignore::distcore.DistcoreWarning")
MODEL = "model.model_config"
SCHEDULER = "parallel.pipeline_config.pipeline_scheduler"
TEXT = """\
run_mode: finetune
use_parallel: True
runner_config:
  batch_size: 3
  gradient_accumulation_steps: 1
runner_wrapper: {type: MFTrainOneStepCell, use_clip_grad: True, max_grad_norm: 0.5}
context: {mode: 0, device_target: Ascend}
parallel_config:
  data_parallel: &dp 2
  model_parallel: 4
  pipeline_stage: 2
  micro_batch_num: 8
parallel:
  parallel_mode: 1
  full_batch: False
  dataset_strategy: [[*dp, 1], [*dp, 1]]
  enable_parallel_optimizer: True
  strategy_ckpt_config: {save_file: ./layouts.ckpt}
  parallel_optimizer_config: {gradient_accumulation_shard: False, parallel_optimizer_threshold: 32}
model:
  model_config: {compute_dtype: bfloat16, num_heads: 8, use_flash_attention: True}
"""
SAMPLE = YAML(typ="safe", pure=True).load(TEXT)
PYNATIVE = {
    "training": {"local_batch_size": 2, "global_batch_size": 64},
    "parallelism": {"data_parallel_shard": 2, "tensor_parallel": 2, "sequence_parallel": True, "pipeline_parallel": 2},
    "model": {"compute_dtype": "bfloat16"},
}


class TestGraphSchema(FormatSuite):
    name = "mindformers"
    sample = SAMPLE
    expected: ClassVar = {
        "backend": "mindspore",
        "strategy": "semi_auto_parallel",
        "parallel.model_parallel": 4,
        "parallel.zero_stage": 1,
        "precision": "bf16",
        "gradient_clipping": 0.5,
        "resources.accelerator": "npu",
    }


class TestPyNativeSchema(FormatSuite):
    name = "mindformers"
    sample = PYNATIVE
    expected: ClassVar = {"strategy": "stand_alone", "parallel.shard_size": 2, "batch.global_size": 64}


def varied(changes, base=SAMPLE):
    data = copy.deepcopy(base)
    for key, value in changes.items():
        *path, name = key.split(".")
        section = data
        for part in path:
            section = section.setdefault(part, {})
        section[name] = value
    return data


def strategy_for(config, world=None):
    environ = {"RANK": "0", "WORLD_SIZE": str(world)} if world else {}
    return distcore.get_strategy(config=config, environment=distcore.get_environment(environ=environ))


def keys_of(config, code=None):
    """The keys of the findings with that code, or else of the errors."""
    return {
        finding.key
        for finding in distcore.check(config)
        if (finding.code == code if code else finding.severity == "error")
    }


def test_a_file_with_anchors(tmp_path):
    (tmp_path / "job.yaml").write_text(TEXT)
    strategy = strategy_for(tmp_path / "job.yaml")
    assert strategy.plan.warnings == ()
    assert strategy.native == {
        "parallel_mode": "semi_auto_parallel",
        "device_num": 16,
        "global_rank": 0,
        "gradients_mean": False,
        "full_batch": False,
        "dataset_strategy": ((2, 1), (2, 1)),
        "pipeline_stages": 2,
        "search_mode": "sharding_propagation",
        "enable_alltoall": False,
        "enable_parallel_optimizer": True,
        "parallel_optimizer_config": {"optimizer_level": "level1", "parallel_optimizer_threshold": 32},
        "strategy_ckpt_config": {"save_file": "./layouts.ckpt"},
    }


def test_findings_have_the_files_own_lines(tmp_path):
    text = TEXT.replace("model_parallel", "model_paralel").replace("threshold: 32", "threshold: big")
    (tmp_path / "job.yaml").write_text(text.replace("micro_batch_num: 8", "micro_batch_num: 1"))
    lines = {finding.code: finding.line for finding in distcore.check(tmp_path / "job.yaml")}
    assert lines == {"unknown-key": 10, "too-few-micro-batches": 12, "invalid-value": 19}


@pytest.mark.parametrize(
    ("written", "mode"),
    [
        (0, "data_parallel"),
        (1, "semi_auto_parallel"),
        ("2", "auto_parallel"),
        (3, "hybrid_parallel"),
        (None, "semi_auto_parallel"),
        ("DATA_PARALLEL", "data_parallel"),
        ("semi_auto_parallel", "semi_auto_parallel"),
        ("STAND_ALONE", "stand_alone"),
        ("MANUAL_PARALLEL", "stand_alone"),
    ],
)
def test_modes_by_number_or_name(written, mode):
    assert strategy_for(varied({"parallel.parallel_mode": written})).native["parallel_mode"] == mode


NO_PIPELINE = {"parallel_config.pipeline_stage": 1}
ACCUMULATE = {"runner_config.gradient_accumulation_steps": 5}


@pytest.mark.parametrize(
    ("changes", "world", "global_size", "overridden"),
    [
        ({}, None, 3 * 2 * 8, set()),
        ({"micro_batch_interleave_num": 2}, None, 3 * 2 * 8 * 2, set()),
        (ACCUMULATE, None, 3 * 2 * 8, {"gradient_accumulation_steps"}),
        ({"parallel_config.vocab_emb_dp": True}, None, 3 * 2 * 8, {"vocab_emb_dp"}),
        ({"parallel_config.optimizer_shard": False}, None, 3 * 2 * 8, {"optimizer_shard"}),
        ({"parallel.full_batch": True}, None, 3 * 2 * 8, {"dataset_strategy"}),
        (NO_PIPELINE, None, 3 * 2, {"micro_batch_num"}),
        (NO_PIPELINE | ACCUMULATE, None, 3 * 2 * 5, {"micro_batch_num"}),
        (
            {"use_parallel": "no", **ACCUMULATE},
            None,
            3,
            {"data_parallel", "model_parallel", "pipeline_stage", "micro_batch_num", "gradient_accumulation_steps"},
        ),
        (
            {"parallel": {"parallel_mode": 0, "full_batch": True}},
            7,
            3 * 7,
            {"data_parallel", "model_parallel", "pipeline_stage", "micro_batch_num", "full_batch"},
        ),
    ],
)
def test_the_global_batch_and_each_overridden_value(changes, world, global_size, overridden):
    plan = strategy_for(varied(changes), world).plan
    assert plan.batch.global_size == global_size
    assert {
        finding.key.rpartition(".")[2] for finding in plan.warnings if finding.code == "overridden-value"
    } == overridden


def test_an_inference_file_keeps_its_degrees():
    degrees = {"data_parallel": 4, "model_parallel": 4, "expert_parallel": 16}
    config = {"run_mode": "predict", "use_parallel": True, "parallel": {"parallel_mode": "STAND_ALONE"}}
    plan = strategy_for({**config, "parallel_config": degrees}).plan
    assert (plan.strategy, plan.world_size, plan.parallel.model_parallel, plan.warnings) == ("stand_alone", 16, 4, ())


def test_semi_auto_must_fill_the_devices_and_auto_need_not():
    with pytest.raises(distcore.ConfigError, match="use 16 of the 32 devices"):
        strategy_for(SAMPLE, 32)
    assert strategy_for(varied({"parallel.parallel_mode": 2}), 32).plan.layout.size("repeat") == 2


@pytest.mark.parametrize(("size", "ours", "theirs"), [(2, 2, 2), (-1, 2, None), (256, 2, 256)])
def test_a_shard_size_may_exceed_data_parallel(size, ours, theirs):
    strategy = strategy_for(varied({"parallel.parallel_optimizer_config.optimizer_weight_shard_size": size}))
    assert strategy.plan.parallel.shard_size == ours
    assert strategy.native["parallel_optimizer_config"].get("optimizer_weight_shard_size") == theirs


CONTEXT = {"parallel_config.context_parallel": 4}
INTERLEAVED = {"parallel.pipeline_config.pipeline_interleave": True}


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"parallel.parallel_mode": 4}, "parallel.parallel_mode"),
        ({"parallel.parallel_mode": True}, "parallel.parallel_mode"),
        ({"parallel.ful_batch": True}, "parallel.ful_batch"),
        ({"parallel.auto_pipeline": True}, "parallel.auto_pipeline"),
        ({"parallel.dataset_strategy": None}, "parallel.full_batch"),
        ({"parallel.dataset_strategy": [[4, 1]]}, "mindspore.dataset_strategy"),
        ({"parallel_config.model_parallel": 0}, "parallel_config.model_parallel"),
        ({"parallel_config.expert_parallel": 3}, "parallel.expert_parallel"),
        ({"run_mode": "eval"}, "parallel_config.pipeline_stage"),
        ({"run_mode": "serve"}, "run_mode"),
        ({"moe_config.expert_num": 8}, "parallel_config.use_seq_parallel"),
        ({f"{MODEL}.fine_grain_interleave": 2}, f"{MODEL}.fine_grain_interleave"),
        ({"recompute_config.recompute": [1, 1, 1]}, "recompute_config.recompute"),
        ({**CONTEXT, f"{MODEL}.use_flash_attention": False}, "parallel_config.context_parallel"),
        ({**CONTEXT, "parallel_config.context_parallel_algo": "ulysses_cp"}, "parallel_config.context_parallel"),
        (
            {
                **CONTEXT,
                "parallel_config.context_parallel_algo": "hybrid_cp",
                "parallel_config.ulysses_degree_in_cp": 3,
            },
            "parallel_config.ulysses_degree_in_cp",
        ),
        ({**INTERLEAVED, SCHEDULER: "seqvpp"}, SCHEDULER),
        ({**INTERLEAVED, SCHEDULER: "zero_bubble_v"}, SCHEDULER),
        (
            {"parallel.parallel_optimizer_config.optimizer_level": "level3"},
            "parallel.parallel_optimizer_config.gradient_accumulation_shard",
        ),
    ],
)
def test_what_mindformers_refuses(changes, key):
    assert keys_of(varied(changes)) == {key}


def test_settings_outside_the_plan_are_listed_in_one_warning():
    changes = {"parallel_config.use_seq_parallel": True, "parallel.dump_local_norm": True, "base_config": "base.yaml"}
    base, listed = distcore.check(varied(changes))
    assert (base.code, listed.code) == ("unread-base-config", "unapplied-setting")
    assert listed.message.endswith("parallel_config.use_seq_parallel, parallel.dump_local_norm")


def test_the_pynative_schema():
    plan = strategy_for(PYNATIVE, 16).plan
    assert (plan.layout.size("replicate"), plan.layout.size("shard"), plan.batch.accumulation) == (2, 2, 4)
    assert keys_of(varied({"parallelism.sequence_parallel": False}, PYNATIVE)) == {"parallelism.tensor_parallel"}
    assert keys_of(varied({"parallelism.tensor_paralel": 2}, PYNATIVE)) == {"parallelism.tensor_paralel"}


def test_a_file_indented_with_non_breaking_spaces_is_refused_at_the_first_such_line(tmp_path):
    path = tmp_path / "pasted.yaml"
    path.write_text(TEXT.replace("\n  ", "\n\xa0\xa0"), encoding="utf-8")
    (finding,) = distcore.check(path)
    assert (finding.severity, finding.line) == ("error", 4)
    assert "non-breaking space" in finding.message


def test_every_file_of_the_corpus_passes_with_mindformers_own_sums(cli, test_data):
    paths = sorted((test_data / "configs/mindformers").iterdir())
    results = json.loads(cli("check", "--json", *paths).stdout)["results"]
    assert len(results) == len(paths) > 20
    for path, result in zip(paths, results, strict=True):
        data = YAML(typ="safe", pure=True).load(path)
        degrees = data["parallel_config"] if data["use_parallel"] else {}
        names = ("data_parallel", "model_parallel", "pipeline_stage", "context_parallel")
        assert result["world_size"] == math.prod(degrees.get(name, 1) for name in names), path.name
        if data["run_mode"] != "predict":
            runner = data["runner_config"]
            has_pipeline = degrees["pipeline_stage"] > 1
            passes = degrees["micro_batch_num"] if has_pipeline else runner.get("gradient_accumulation_steps", 1)
            expected = runner["batch_size"] * degrees["data_parallel"] * data["micro_batch_interleave_num"] * passes
            assert result["batch"]["global_size"] == expected, path.name
