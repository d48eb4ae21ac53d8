"""Our verdicts and our dicts, against DeepSpeed's own reader."""

import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distcore
from distcore_deepspeed import PRESETS
from distcore_deepspeed.config import keys

pytestmark = [pytest.mark.framework, pytest.mark.filterwarnings("ignore")]
TERMS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def theirs(config, world=1):
    from deepspeed.runtime import config as module

    with mock.patch.object(module, "dist", mock.Mock(get_rank=lambda: 0, get_world_size=lambda: world)):
        return module.DeepSpeedConfig(config)


def accepts(config, world=1):
    try:
        return theirs(config, world)
    except (AssertionError, ValueError):
        return None


def ours(config, world):
    variables = {"RANK": "0", "WORLD_SIZE": str(world)}
    try:
        return distcore.get_strategy(config=config, environment=distcore.get_environment(environ=variables))
    except distcore.ConfigError:
        return None


@given(
    st.tuples(st.none() | st.sampled_from([8, 12, 24, 30, 48, 96]), *[st.none() | st.integers(1, 6)] * 2).filter(
        lambda terms: terms[0] or terms[1]
    ),
    st.sampled_from([{}, {"tensor_parallel": {"autotp_size": 2}}, {"sequence_parallel_size": 2}]),
    st.integers(1, 4),
)
def test_batch_arithmetic_agrees(terms, degree, copies):
    world = copies * (2 if degree else 1)
    config = {key: value for key, value in zip(TERMS, terms, strict=True) if value} | degree
    expected = accepts(config, world)
    strategy = ours(config, world)
    assert (strategy is None) == (expected is None)
    if strategy:
        emitted = theirs(strategy.native, world)
        for name in (*TERMS, "gradient_clipping"):
            assert strategy.native[name] == getattr(expected, name) == getattr(emitted, name)


@given(
    st.sampled_from([None, *PRESETS]),
    st.sampled_from(["fp32", "bf16", "fp16"]),
    st.sampled_from([None, 0.5]),
    st.sampled_from([{}, {"accumulation": 3}, {"micro_size": 2}, {"global_size": 24}]),
    st.integers(1, 4),
)
def test_every_dict_means_to_deepspeed_what_the_plan_says(preset, precision, clipping, batch, world):
    config = {"strategy": preset, "precision": precision, "gradient_clipping": clipping, "batch": batch}
    strategy = ours({"backend": "deepspeed", **config}, world)
    plan = strategy.plan
    read = theirs(strategy.native, world)
    assert (read.zero_optimization_stage, read.gradient_clipping) == (plan.parallel.zero_stage, clipping or 0)
    assert (read.bfloat16_config.enabled, read.float16_config.enabled) == (precision == "bf16", precision == "fp16")
    assert getattr(read.zero_config.offload_optimizer, "device", "none") == plan.parallel.offload
    assert read.gradient_accumulation_steps == plan.batch.accumulation


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize(
    ("zero", "others"),
    [
        ({"offload_optimizer": {"device": "cpu", "ratio": 0.5}}, {}),
        ({"compute_grad_norm": False}, {}),
        ({"cpu_offload": True, "offload_optimizer": {"device": "cpu"}}, {}),
        ({"reduce_bucket_size": 0}, {}),
        ({}, {"gradient_allreduce_op": "sum"}),
        ({}, {"communication_data_type": "int8"}),
        ({}, {"fp16": {"enabled": True, "fp16_master_weights_and_grads": True}}),
        ({}, {"bf16": {"enabled": True, "bf16_optimizer_states": True}}),
        ({}, {"fp16": {"enabled": True, "loss_scale_window": 0}}),
    ],
)
def test_verdicts_on_other_keys_agree(stage, zero, others):
    config = {"train_batch_size": 1, "zero_optimization": {"stage": stage, **zero}, **others}
    assert (ours(config, 1) is None) == (accepts(config) is None)


def test_the_table_of_keys_is_deepspeeds():
    from deepspeed.runtime import config

    zero = keys.KEYS["zero_optimization"]
    read = theirs({"train_batch_size": 1, "zero_optimization": {"offload_param": {}, "offload_optimizer": {}}})
    for table, model in (
        (zero, read.zero_config),
        (zero["offload_param"], read.zero_config.offload_param),
        (zero["offload_optimizer"], read.zero_config.offload_optimizer),
        (keys.KEYS["fp16"], read.float16_config),
        (keys.KEYS["bf16"], read.bfloat16_config),
    ):
        fields = type(model).model_fields
        assert set(table) == {*fields, *(field.alias for field in fields.values() if field.alias)}
    removed = {f"zero_optimization.{name}" for name in config._REMOVED_ZERO_CONFIG_KEYS}
    assert removed | set(config._REMOVED_TOP_LEVEL_CONFIG_KEYS) == keys.REMOVED


def test_deepspeeds_examples_mean_the_same_through_distcore(test_data):
    compared = 0
    for file in (test_data / "configs" / "deepspeed").iterdir():
        if {"syntax", "auto-values", "removed-feature"} & {finding.code for finding in distcore.check(file)}:
            continue
        strategy = distcore.get_strategy(config=file)
        before, after = (
            theirs(config, strategy.plan.world_size) for config in (json.loads(file.read_text()), strategy.native)
        )
        for name in (
            *TERMS,
            "gradient_clipping",
            "zero_config",
            "float16_config",
            "bfloat16_config",
            "optimizer_params",
        ):
            assert getattr(before, name) == getattr(after, name), (file, name)
        compared += 1
    assert compared >= 10
