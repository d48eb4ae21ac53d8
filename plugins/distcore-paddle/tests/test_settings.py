"""What a config becomes, and what is wrong with it, with no Paddle installed."""

import pytest

import distcore

ALONE = distcore.get_environment("local", {})


def describe(config):
    return distcore.get_strategy("paddle", config, environment=ALONE).describe()


def found(config):
    return [(finding.severity, finding.code, finding.key) for finding in distcore.check(config, "paddle")]


@pytest.mark.parametrize(
    ("options", "preset"),
    [
        ({}, "collective"),
        ({"servers": 2}, "async"),
        ({"servers": 2, "geo_step": 4}, "geo"),
        ({"heter_workers": 1}, "heter"),
    ],
)
def test_the_roles_choose_the_preset(options, preset):
    assert distcore.get_strategy("paddle", {"paddle": options}, environment=ALONE).plan.strategy == preset


def test_a_hybrid_job():
    config = {
        "parallel": {"model_parallel": 4, "pipeline_stage": 2, "micro_batch_num": 8, "zero_stage": 1, "shard_size": 8},
        "batch": {"global_size": 2048, "micro_size": 2},
        "precision": "bf16",
        "resources": {"nodes": 64, "procs_per_node": 8},
    }
    assert describe(config) == {
        "hybrid_configs": {"dp_degree": 8, "mp_degree": 4, "pp_degree": 2, "sharding_degree": 8, "sep_degree": 1},
        "pipeline_configs": {"accumulate_steps": 16, "micro_batch_size": 2},
        "amp": True,
        "amp_configs": {"use_pure_bf16": True, "use_dynamic_loss_scaling": False},
    }


@pytest.mark.parametrize(
    ("config", "code", "key"),
    [
        ({"strategy": "geo"}, "missing-key", "paddle.geo_step"),
        *(
            ({"strategy": "geo", "paddle.geo_step": step}, "invalid-value", "paddle.geo_step")
            for step in (0, -3, True, 1.5, "x", 2**31)
        ),
        ({"strategy": "async", "paddle.servers": 0}, "invalid-value", "paddle.servers"),
        ({"strategy": "collective", "paddle.servers": 2}, "preset-conflict", "paddle.servers"),
        ({"strategy": "async", "paddle.heter_workers": 2}, "preset-conflict", "paddle.heter_workers"),
        ({"strategy": "gpubox", "resources.accelerator": "cpu"}, "preset-conflict", "resources.accelerator"),
        ({"strategy": "async", "paddle.dump_fields": "abc"}, "invalid-value", "paddle.dump_fields"),
        ({"strategy": "async", "paddle.fs_client.password": "x"}, "unknown-key", "paddle.fs_client.password"),
        ({"strategy": "sync", "precision": "bf16"}, "unsupported-setting", "precision"),
        ({"strategy": "sync", "gradient_clipping": 1}, "unsupported-setting", "gradient_clipping"),
        (
            {"strategy": "sync", "batch": {"global_size": 8, "micro_size": 4}, "resources.procs_per_node": 1},
            "unsupported-setting",
            "batch.accumulation",
        ),
        ({"parallel.expert_parallel": 2}, "unsupported-setting", "parallel.expert_parallel"),
        ({"parallel": {"zero_stage": 2, "pipeline_stage": 2}}, "conflicting-keys", "parallel.zero_stage"),
        ({"parallel": {"zero_stage": 1, "offload": "cpu"}}, "unsupported-setting", "parallel.offload"),
        ({"parallel": {"zero_stage": 3, "offload": "nvme"}}, "unsupported-setting", "parallel.offload"),
    ],
    ids=str,
)
def test_errors(config, code, key):
    assert found(config) == [("error", code, key)]


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("collective", {"dump_fields": ["user"]}),
        ("async", {"geo_step": 4}),
        ("async", {"fs_client": {"user": "me"}}),
        ("geo", {"table_parameters": {"emb": {"shard_num": 2}}, "geo_step": 4}),
    ],
)
def test_a_setting_without_effect_is_named(mode, options):
    assert found({"strategy": mode, "paddle": options}) == [
        ("warning", "unused-setting", f"paddle.{next(iter(options))}")
    ]


@pytest.mark.parametrize(
    ("key", "value", "code", "hint"),
    [
        ("shard_nmu", 4, "unknown-key", "'shard_num'"),
        ("acessor.fea_dim", 4, "unknown-key", "'accessor'"),
        ("accessor.embed_sgd_param.adagrad.learning_rat", 0.1, "unknown-key", "'learning_rate'"),
        ("accessor", "SparseAccessor", "unknown-key", "takes a mapping"),
        ("shard_num.value", 4, "unknown-key", "takes one value"),
        ("shard_num", [4, 5], "invalid-value", "shard_num"),
        ("table_class", "Nope", "invalid-value", "MemorySparseTable"),
        ("accessor.embed_sgd_param.adam.weight_bounds", [10, -10], "invalid-value", "lowest"),
    ],
)
def test_a_table_key_that_paddle_would_drop_or_misread(key, value, code, hint):
    (finding,) = distcore.check({"strategy": "async", f"paddle.table_parameters.emb.{key}": value}, "paddle")
    assert (finding.severity, finding.code, finding.key) == ("error", code, f"paddle.table_parameters.emb.{key}")
    assert hint in str(finding)


def test_a_table_may_have_paddles_default_name():
    config = {"strategy": "async", "paddle": {"table_parameters": {"embedding_0.w_0": {"shard_num": "4"}}}}
    assert describe(config)["sparse_table_configs"] == {
        "embedding_0.w_0": {"table_parameters.embedding_0.w_0.shard_num": 4}
    }


@pytest.mark.parametrize(("password", "shown"), [("hunter2", "********"), ("${env:PASSWORD}", "${env:PASSWORD}")])
def test_the_password_is_never_described(password, shown):
    config = {"strategy": "sync", "paddle.fs_client": {"uri": "afs://host", "passwd": password}}
    assert describe(config)["fs_client_param"] == {
        "uri": "afs://host",
        "user": "",
        "passwd": shown,
        "hadoop_bin": "hadoop",
    }


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"strategy": "async"}, "strategy"),
        ({"strategy": "geo", "paddle.geo_step": 4}, "strategy"),
        ({"strategy": "fsdp", "resources.procs_per_node": 2}, "parallel.zero_stage"),
        ({"parallel.model_parallel": 2}, "parallel.model_parallel"),
    ],
)
def test_what_has_no_engine_is_refused_by_name(config, key):
    with pytest.raises(distcore.ConfigError) as caught:
        distcore.get_strategy("paddle", config).engine(object)
    assert [(finding.code, finding.key) for finding in caught.value.findings] == [("no-engine", key)]


@pytest.mark.parametrize(("preset", "stage"), [("ddp", 0), ("fsdp", 3), ("fsdp2", 3)])
def test_the_common_presets_are_collective(preset, stage):
    settings = distcore.get_strategy("paddle", {"strategy": preset, "resources.procs_per_node": 2}).describe()
    assert settings.get("sharding_configs", {}).get("stage", 0) == stage
    assert settings["hybrid_configs"]["dp_degree"] == (1 if stage else 2)
