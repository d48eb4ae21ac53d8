"""PaddleRec's files."""

import pytest

import distcore
from distcore_paddle.parameter_server.tables import flatten

pytestmark = pytest.mark.filterwarnings("ignore::distcore.DistcoreWarning")

NESTED = {
    "runner": {"sync_mode": "async", "train_batch_size": 8, "epochs": 3, "fs_client": {"uri": "afs://host"}},
    "hyper_parameters": {"optimizer": {"class": "Adam", "strategy": "sync"}, "fc_sizes": [4, 2], "batch_size": 2},
    "table_parameters": {"emb": {"accessor": {"embed_sgd_param": {"adagrad": {"weight_bounds": [-10, 10]}}}}},
    "stat_var_names": ["auc"],
}


def strategy_of(config):
    return distcore.get_strategy(config=config, environment=distcore.get_environment("local", {}))


def test_the_flat_dict_is_the_file():
    flat = {**dict(flatten(NESTED)), "config_abs_dir": "/models/dnn", "yaml_path": "config.yaml"}
    assert distcore.check(flat) == []
    assert strategy_of(flat).describe() == strategy_of(NESTED).describe()
    key = "table_parameters.emb.accessor.embed_sgd_param.adagrad.weight_bounds"
    assert strategy_of(flat).describe()["sparse_table_configs"] == {"emb": {key: [-10.0, 10.0]}}


@pytest.mark.parametrize("config", [{"runner": {"epochs": 1}}, {"runner": None}, {"runner.sync_mode": None}])
def test_without_sync_mode_it_is_collective(config):
    assert strategy_of(config).plan.strategy == "collective"


@pytest.mark.parametrize(
    ("runner", "accelerator"),
    [
        ({}, "auto"),
        ({"use_gpu": 0}, "cpu"),
        ({"use_gpu": "no"}, "cpu"),
        ({"use_gpu": 1, "use_xpu": False}, "gpu"),
        ({"use_gpu": True, "use_xpu": True}, "xpu"),
        ({"use_gpu": False, "use_npu": "True"}, "npu"),
    ],
)
def test_the_device(runner, accelerator):
    assert strategy_of({"runner": runner}).plan.resources.accelerator == accelerator


@pytest.mark.parametrize(
    ("text", "severity", "line", "words"),
    [
        ("runner:\n  epochs: 1\n  sync_mode: asnyc", "error", 3, "'async'"),
        ("runner:\n  sync_mode: geo\n  geo_step: 0", "error", 3, "geo_step"),
        ("runner:\n  sync_mode: async\n  dump_fields: user", "error", 3, "letters"),
        ("runner:\n  sync_mode: async\ntable_parameters:\n  emb:\n    shard_nmu: 4", "error", 5, "'shard_num'"),
        ("runner:\n  sync_mode: async\n  fs_client:\n    uri: afs://a\n    passwd: 123456", "error", 5, "quotes"),
        ("runner:\n  use_gpu: maybe", "error", 2, "True or False"),
        ("runner:\n  train_batch_size: 0", "error", 2, "train_batch_size"),
        ("runner:\n- name: train", "error", 1, "PaddleRec 1"),
        ("runner:\n  sync_mod: async", "warning", 2, "'runner.sync_mode'"),
        ("runner: {}\nsync_mode: async", "warning", 2, "'runner.sync_mode'"),
        ("runner:\n  sync_mode: async\n  adam_d2sum: false", "warning", 3, "'hyper_parameters.adam_d2sum'"),
        ("runner:\n  with_coordinator: 1", "warning", 2, "federated"),
        ("runner: {}\npaddle:\n  servers: 2", "warning", 3, "second file"),
        ("runner: {}\ntable_parameters:\n  emb: {shard_num: 4}", "warning", 2, "collective"),
    ],
)
def test_a_fault_gets_its_line(tmp_path, text, severity, line, words):
    (tmp_path / "config.yaml").write_text(text)
    (finding,) = distcore.check(tmp_path / "config.yaml")
    assert (finding.severity, finding.line) == (severity, line)
    assert words in str(finding)
    assert "123456" not in str(finding)


def test_the_corpus_resolves_as_paddlerec_reads_it(test_data):
    from ruamel.yaml import YAML

    loader = YAML(typ="safe")
    loader.allow_duplicate_keys = True
    files = sorted((test_data / "configs" / "paddlerec").glob("*.yaml"))
    assert files
    for file in files:
        runner = loader.load(file)["runner"]
        plan = strategy_of(file).plan
        assert plan.strategy == runner.get("sync_mode", "collective"), file
        assert plan.batch.micro_size == runner.get("train_batch_size"), file
        assert not [finding for finding in plan.warnings if "does not read" in finding.message], file
