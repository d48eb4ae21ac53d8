"""What holds without torch."""

import subprocess
import sys

import pytest

import distcore
from distcore.testing import ParallelConfigSuite, StrategySuite


class TestStrategy(StrategySuite):
    name = "torch"
    test_rank_order_matches_the_layout = None  # test_is_really_split checks the groups


class TestParallelConfig(ParallelConfigSuite):
    backend = "torch"


def findings(**config):
    found = distcore.check({"backend": "torch", "resources": {"procs_per_node": 4}, **config})
    return [(finding.severity, finding.code, finding.key) for finding in found]


@pytest.mark.parametrize(("stage", "offload"), [(3, "nvme"), (1, "cpu"), (0, "cpu")])
def test_refuses_an_offload_that_torch_lacks(stage, offload):
    refusal = ("error", "unsupported-setting", "parallel.offload")
    assert findings(parallel={"zero_stage": stage, "offload": offload}) == [refusal]


def test_warns_of_an_option_without_effect():
    options = {"torch": {"cast_parameters": True}, "precision": "bf16"}
    assert findings(**options) == [("warning", "unused-setting", "torch.cast_parameters")]
    assert findings(**options, strategy="fsdp") == []


def test_describes_the_mesh():
    parallel = {"data_parallel": 4, "shard_size": 2, "model_parallel": 2, "pipeline_stage": 2}
    described = distcore.get_strategy("torch", {"strategy": "fsdp", "parallel": parallel}).describe()
    assert described["mesh"] == {"pipeline": 2, "replicate": 2, "shard": 2, "context": 1, "model": 2}
    assert (described["data_parallel"], described["reshard_after_forward"]) == ("fsdp2", True)


@pytest.mark.parametrize("backend", ["torch", "deepspeed"])
def test_a_pipeline_silences_nccls_warning_of_its_schedules_own_sends(backend, monkeypatch):
    name = "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING"
    strategy = distcore.get_strategy(backend, {"parallel": {"pipeline_stage": 2}, "batch": {"micro_size": 1}})
    assert strategy.variables()[name] == "false"
    monkeypatch.setenv(name, "true")
    assert name not in strategy.variables()


def test_the_mesh_and_the_engine_need_the_job():
    strategy = distcore.get_strategy("torch", {})
    with pytest.raises(distcore.LaunchError, match="with strategy"):
        _ = strategy.native
    with pytest.raises(distcore.LaunchError, match="with strategy"):
        strategy.prepare(object, object)


def test_the_hooks_import_nothing_heavy():
    code = (
        "import sys, distcore_torch as plugin\n"
        "[getattr(plugin, name)() for name in dir(plugin) if name.startswith('distcore_')]\n"
        "print([name for name in ('torch', 'pydantic') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
