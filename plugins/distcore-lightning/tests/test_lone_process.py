"""One device, notebooks, and what a Trainer is told before anything starts."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.framework

EXACT = 1e-6
NO_FRAMEWORK = """
import contextlib, importlib.util, json, sys
import distcore
from distcore.cli import main
from distcore_lightning import LightningStrategy

frameworks = ["torch", "pytorch_lightning", "lightning", "lightning_fabric", "deepspeed"]
assert all(importlib.util.find_spec(name) for name in frameworks)
for preset in LightningStrategy.presets:
    config = {"backend": "lightning", "strategy": preset, "resources": {"procs_per_node": 2}}
    assert distcore.check(config) == []
    distcore.get_strategy(config=config).describe()
for command in (["check", "--backend", "lightning", "--strategy", "deepspeed_stage_3"], ["env"], ["plugins"]):
    sys.argv[1:] = command
    try:
        main()
    except SystemExit as end:
        assert not end.code
print(json.dumps([name for name in frameworks if name in sys.modules]))
"""


@pytest.fixture(scope="module")
def case(alone, by_case):
    return lambda name, error=None: by_case(alone, name, error)[0]


def test_checking_and_describing_import_no_framework():
    done = subprocess.run([sys.executable, "-c", NO_FRAMEWORK], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == []


@pytest.mark.parametrize(
    ("name", "cls"),
    [
        ("plain", "SingleDeviceStrategy"),
        ("plain fabric", "SingleDeviceStrategy"),
        ("ddp", "DDPStrategy"),
        ("fsdp2", "ModelParallelStrategy"),
        ("deepspeed_stage_3_offload", "DeepSpeedStrategy"),
    ],
)
def test_one_device_trains_plainly_unless_a_preset_is_named(case, name, cls):
    assert case(name)["difference"] < EXACT
    assert case(name)["class"].endswith(cls)


def test_one_device_offloads(case):
    assert case("deepspeed_stage_3_offload")["zero"] == [3, "cpu", "cpu"]


def test_plain_training_has_the_configs_variables_and_no_process_group(case):
    assert (case("plain")["variable"], case("plain")["has_group"]) == ("yes", False)


def test_training_does_not_make_the_process_look_launched(case):
    assert case("still alone") == "local"


def test_a_signal_stops_a_lone_trainer(case):
    assert case("SIGTERM") == {"steps": 3, "afterwards": True}


@pytest.mark.parametrize("name", ["ddp_notebook", "notebook without preset"])
def test_a_notebook_forks_its_ranks(case, name):
    assert case(name)["difference"] < EXACT
    assert (case(name)["ranks"], case(name)["afterwards"]) == (1 + 2, [["parent"], False])


def test_fabric_forks_its_ranks(case):
    assert case("forked fabric")["difference"] < EXACT
    assert case("forked fabric")["world"] == 2


def test_the_keywords_have_only_what_the_config_sets(case):
    two = {"strategy": "DDPStrategy", "accelerator": "auto", "devices": 2, "num_nodes": 1, "precision": "bf16-mixed"}
    assert case("keywords") == [
        {"strategy": "SingleDeviceStrategy", "accelerator": "auto", "devices": 1, "num_nodes": 1},
        {**two, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5},
        two,
    ]


def test_the_import_name_is_the_one_that_the_calling_code_uses(case):
    trainers = ["pytorch_lightning", *["lightning.pytorch"] * 3, "pytorch_lightning"]
    assert case("packages") == [*trainers, "lightning.fabric", "lightning_fabric"]


def test_every_name_that_lightning_has_is_a_preset_or_refused(case):
    assert case("unhandled names") == []


def test_a_fabric_loop_is_warned_of_eval_mode_and_of_settings_that_it_ignores(case):
    settings = ["gradient_clipping is 0.5", "batch.accumulation is 4"]
    assert case("careless loop") == ["the model is being trained in eval mode", *settings]


def test_a_scheduler_waits_while_fp16_finds_its_loss_scale(case):
    assert 0 < case("fp16 overflow")["scheduler steps"] == case("fp16 overflow")["updates"] < 6


@pytest.mark.parametrize(
    "name",
    [
        *("register_signal_handlers", "_original_handlers", "signal_handlers", "_configure_launcher", "configure_ddp"),
        *("_load_combined_loader_states", "on_run_start", "_get_monitor_value", "on_load_checkpoint", "pl_load"),
    ],
)
def test_a_lightning_without_a_name_that_is_patched_is_refused(case, name):
    case(f"without {name}", error=f"has no {name} in this version of Lightning")


@pytest.mark.parametrize("preset", ["auto", "ddp"])
def test_a_trainer_can_be_pickled_while_it_trains(case, preset):
    assert case(f"pickled under {preset}") == {"pickles": 4}


def test_a_trainer_can_be_pickled(case):
    assert case("pickled") == {"has_same_class": True, "world": 2}


@pytest.mark.parametrize(("name", "device"), [("all gpus visible", "cuda:2"), ("one gpu visible", "cuda:0")])
def test_the_device_is_the_one_that_the_scheduler_shows(case, name, device):
    ranks = {"global_rank": 5, "local_rank": 2, "node_rank": 1}
    assert case(name) == {"device": device, **ranks, "sampler": {"num_replicas": 8, "rank": 5}}


def test_a_pod_knows_its_first_rank_before_it_starts_the_others(case):
    assert case("second pod") == 2


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("pods apart", "set resources.nodes to 2"),
        ("nodes unplaced", "distcore run --nodes 2"),
        ("other devices", "devices=3"),
        ("batch for one device", "devices=2"),
        ("other precision", "precision='64-true'"),
        ("other clipping", "gradient_clip_val=2"),
        ("other accumulation", "accumulate_grad_batches=2"),
        ("fp16", "bf16 instead of fp16"),
        ("notebook with ddp", "use the preset ddp_notebook"),
    ],
)
def test_what_cannot_be_applied_is_refused(case, name, words):
    case(name, error=words)
