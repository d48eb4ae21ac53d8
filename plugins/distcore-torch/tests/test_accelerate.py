"""Accelerate's file, against Accelerate's own reading of it."""

import json
import os
import sys
from typing import ClassVar
from unittest import mock

import pytest

import distcore
from distcore.testing import FormatSuite
from distcore_torch.accelerate.overrides import check_script

FSDP2 = {"fsdp_version": 2}
MESH = {f"parallelism_config_{axis}_size": 2 for axis in ("dp_replicate", "dp_shard", "tp")}
OFFLOADED = {
    "zero_stage": 3,
    "offload_param_device": "cpu",
    "gradient_accumulation_steps": 4,
    "gradient_clipping": 0.5,
    "zero3_init_flag": True,
    "zero3_save_16bit_model": True,
}


def file(kind="FSDP", processes=8, **keys):
    return {"distributed_type": kind, "num_processes": processes, **keys}


def plan(data):
    return distcore.get_strategy(config=data).plan


class TestFormat(FormatSuite):
    name = "accelerate"
    sample: ClassVar = file(
        num_machines=2,
        machine_rank=0,
        gpu_ids="all",
        mixed_precision="bf16",
        fsdp_config={**FSDP2, "fsdp_transformer_layer_cls_to_wrap": "Block", "fsdp_min_num_params": 1},
        parallelism_config=MESH,
        dynamo_config={"dynamo_backend": "INDUCTOR"},
        fp8_config={"override_linear_precision": [False] * 3},
        deepspeed_config=OFFLOADED,
    )
    expected: ClassVar = {"backend": "torch", "precision": "bf16", "parallel.shard_size": 2, "resources.nodes": 2}


class TestFormatWithDeepSpeed(TestFormat):
    sample: ClassVar = file("DEEPSPEED", deepspeed_config=OFFLOADED)
    expected: ClassVar = {"backend": "deepspeed", "parallel.offload": "cpu", "batch.accumulation": 4}


#: A file, and its world, data_parallel, zero_stage, shard_size and offload.
LAYOUTS = [
    ({"distributed_type": "NO"}, (1, 1, 0, 1, "none")),
    (file("NO", 4), (1, 1, 0, 1, "none")),
    (file("MULTI_GPU", num_machines=2, gpu_ids="0,1,2,3", debug=True), (8, 8, 0, 1, "none")),
    (file("MULTI_GPU", dynamo_config={"dynamo_backend": "inductor"}, mixed_precision="fp16"), (8, 8, 0, 1, "none")),
    (file(), (8, 8, 3, 8, "none")),
    (file(fsdp_config={"fsdp_sharding_strategy": 2, "fsdp_offload_params": True}), (8, 8, 2, 8, "cpu")),
    (file(fsdp_config={"sharding_strategy": "NO_SHARD"}), (8, 8, 0, 1, "none")),
    (file(fsdp_config={"fsdp_sharding_strategy": "HYBRID_SHARD"}, num_machines=2), (8, 8, 3, 4, "none")),
    (file(fsdp_config={"fsdp_reshard_after_forward": "SHARD_GRAD_OP"}), (8, 8, 3, 8, "none")),
    (file(fsdp_config={**FSDP2, "fsdp_reshard_after_forward": False}), (8, 8, 2, 8, "none")),
    (file(fsdp_config={**FSDP2, "fsdp_sharding_strategy": "NO_SHARD"}), (8, 8, 3, 8, "none")),
    (file(fsdp_config=FSDP2, parallelism_config=MESH), (8, 4, 3, 2, "none")),
    (file(fsdp_config=FSDP2, parallelism_config={"parallelism_config_cp_size": 8}), (8, 1, 3, 1, "none")),
    (file("DEEPSPEED"), (8, 8, 2, 8, "none")),
    (file("DEEPSPEED", deepspeed_config=OFFLOADED, mixed_precision="bf16"), (8, 8, 3, 8, "cpu")),
    (file("DEEPSPEED", deepspeed_config={"offload_param_device": "cpu"}), (8, 8, 2, 8, "none")),
    (file("DEEPSPEED", deepspeed_config={"zero_stage": 3, "offload_optimizer_device": "nvme"}), (8, 8, 3, 8, "nvme")),
]


@pytest.mark.filterwarnings("ignore::distcore.DistcoreWarning")
@pytest.mark.parametrize(("data", "expected"), LAYOUTS)
def test_resolves_to_a_layout(data, expected):
    world = plan(data).world_size
    parallel = plan(data).parallel
    assert (world, parallel.data_parallel, parallel.zero_stage, parallel.shard_size, parallel.offload) == expected


def as_accelerate_reads(variables):
    """The settings that a script on Accelerate ends up with."""
    from accelerate import ParallelismConfig, utils

    # Accelerate refuses these two on a CPU.
    on_a_cpu = {"FSDP_SYNC_MODULE_STATES": "false", "FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}
    names = ("ACCELERATE_MIXED_PRECISION", "ACCELERATE_DEBUG_MODE", *on_a_cpu)
    with mock.patch.dict(os.environ, {**variables, **on_a_cpu}):
        return {
            "variables": [variables.get(name) for name in names],
            "fsdp": variables.get("ACCELERATE_USE_FSDP") and vars(utils.FullyShardedDataParallelPlugin()),
            "deepspeed": variables.get("ACCELERATE_USE_DEEPSPEED") and utils.DeepSpeedPlugin().deepspeed_config,
            "mesh": variables.get("ACCELERATE_USE_PARALLELISM_CONFIG") and ParallelismConfig().to_json(),
            "dynamo": utils.TorchDynamoPlugin().to_dict(),
        }


@pytest.mark.framework
@pytest.mark.filterwarnings("ignore::distcore.DistcoreWarning")
@pytest.mark.parametrize("data", [data for data, _ in LAYOUTS if data["distributed_type"] != "NO"])
def test_agrees_with_accelerates_own_launcher(data, tmp_path):
    from accelerate.commands import launch
    from accelerate.utils import launch as environments

    (tmp_path / "config.yaml").write_text(json.dumps(data))
    flags = ["--config_file", str(tmp_path / "config.yaml"), "--main_process_port", "0", "train.py"]
    arguments = launch._validate_launch_command(launch.launch_command_parser().parse_args(flags))[0]
    if arguments.use_deepspeed:
        arguments.deepspeed_fields_from_accelerate_config = ""
        variables = environments.prepare_deepspeed_cmd_env(arguments)[1]
    else:
        variables = environments.prepare_multi_gpu_env(arguments)
    ours = plan(data)
    theirs = as_accelerate_reads(variables)
    assert as_accelerate_reads(ours.env) == theirs
    assert ours.resources.procs_per_node == int(arguments.nproc_per_node)
    fsdp = theirs["fsdp"]
    if fsdp:
        stages = {"FULL_SHARD": 3, "HYBRID_SHARD": 3, "SHARD_GRAD_OP": 2, "NO_SHARD": 0, True: 3, False: 2}
        setting = fsdp["sharding_strategy"].name if fsdp["fsdp_version"] == 1 else fsdp["reshard_after_forward"]
        assert ours.parallel.zero_stage == stages[setting]
    if theirs["deepspeed"]:
        assert ours.parallel.zero_stage == theirs["deepspeed"]["zero_optimization"]["stage"]


DEEPSPEED = file("DEEPSPEED", 1, deepspeed_config={"gradient_accumulation_steps": 1, "gradient_clipping": 1.0})
JSON_FILE = {"train_batch_size": 8, "gradient_clipping": 1.0, "zero_optimization": {"stage": 3}}


@pytest.fixture
def launch(cli, tmp_path):
    """Run a script in a subfolder, and give its variables and the launcher's warnings."""

    def run(config, *flags, source="", arguments=()):
        (tmp_path / "job.json").write_text(json.dumps(config))
        (tmp_path / "tools").mkdir(exist_ok=True)
        (tmp_path / "tools/train.py").write_text(f"import json, os\nprint(json.dumps(dict(os.environ)))\n{source}")
        done = cli("run", "--no-prefix", "-c", "job.json", *flags, "tools/train.py", *arguments, cwd=tmp_path)
        return json.loads(done.stdout), done.stderr

    return run


@pytest.mark.framework
def test_accelerate_reads_the_flags_that_were_given_to_run(launch):
    settings = ("batch.accumulation=4", "precision=bf16", "parallel.zero_stage=1", "gradient_clipping=null")
    for config in (DEEPSPEED, JSON_FILE):
        variables, warnings = launch(config, *(f"--set={setting}" for setting in settings))
        read = as_accelerate_reads(variables)
        assert read["variables"][0] == "bf16"
        assert read["deepspeed"]["gradient_accumulation_steps"] == 4
        assert read["deepspeed"]["gradient_clipping"] == 0
        assert read["deepspeed"]["zero_optimization"]["stage"] == 1
        assert "script-ignores-setting" not in warnings
    assert read["deepspeed"]["train_batch_size"] == 8


def test_with_deepspeed_a_script_imports_from_the_working_folder(launch, tmp_path):
    (tmp_path / "own_library.py").touch()
    variables, warnings = launch(DEEPSPEED, "--set=env.ACCELERATE_GRADIENT_CLIPPING=3", source="import own_library")
    assert variables["ACCELERATE_GRADIENT_CLIPPING"] == "3"
    assert warnings == ""


@pytest.mark.filterwarnings("ignore::distcore.DistcoreWarning")
@pytest.mark.parametrize("data", [data for data, _ in LAYOUTS])
def test_a_file_by_itself_loses_no_setting(data, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import accelerate")
    assert check_script(plan(data), str(script), [], []) == []


ON_ACCELERATE = "if False:\n    from accelerate import Accelerator"


@pytest.mark.parametrize(
    ("config", "flag", "keywords", "expected"),
    [
        (file("FSDP", 1), "--set=parallel.zero_stage=2", {}, "does not get these: parallel.zero_stage ["),
        (DEEPSPEED, "--set=batch.micro_size=2", {}, "does not get these: batch.micro_size ["),
        ({"backend": "torch", "precision": "bf16"}, "--strategy=ddp", {"source": ON_ACCELERATE}, "strategy ["),
        (JSON_FILE, "--set=precision=bf16", {"arguments": ["--deepspeed", "job.json"]}, "its own DeepSpeed file"),
        (JSON_FILE, "-n1", {"arguments": ["--deepspeed", "job.json"]}, None),
        (file("FSDP", 1), "--set=batch.micro_size=2", {"source": "import distcore"}, None),
    ],
)
def test_a_setting_that_cannot_reach_the_script_is_a_warning(launch, config, flag, keywords, expected):
    warnings = launch(config, flag, **keywords)[1]
    assert expected in warnings if expected else "script-ignores-setting" not in warnings


@pytest.mark.parametrize(("module", "name"), [("tools.train", "train.py"), ("tools", "__main__.py")])
@pytest.mark.parametrize("is_installed", [False, True])
def test_a_module_gets_the_same_warning(cli, tmp_path, module, name, is_installed):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / name).write_text(ON_ACCELERATE)
    place = {"env": {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}} if is_installed else {"cwd": tmp_path}
    warnings = cli("run", "--backend=torch", "--set=gradient_clipping=1", "-m", module, **place).stderr
    assert f"{name} takes its settings from Accelerate, and does not get these: gradient_clipping [" in warnings


@pytest.mark.parametrize(("flags", "lost"), [((), None), (("--set=precision=bf16",), "precision")])
def test_under_torchrun_every_change_to_the_file_is_a_warning(cli, tmp_path, flags, lost):
    (tmp_path / "job.json").write_text(json.dumps(DEEPSPEED))
    (tmp_path / "train.py").write_text(ON_ACCELERATE)
    # torchrun is not needed for this, and --hang-timeout is refused just before it would start.
    done = cli("run", "--nodes=1:2", "--hang-timeout=9", "-c", "job.json", *flags, "train.py", cwd=tmp_path, code=1)
    assert "torchrun" in done.stderr
    assert f"does not get these: {lost} [" in done.stderr if lost else "script-ignores-setting" not in done.stderr


def test_the_engine_gets_the_units_and_their_recomputation():
    fsdp = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "transformer_layer_cls_to_wrap": "A, B"}
    options = plan(file(fsdp_config={**fsdp, "activation_checkpointing": "yes"})).options
    assert options.units == ("A", "B")
    assert options.recompute


@pytest.mark.parametrize(
    ("data", "severity", "code", "key"),
    [
        ({"compute_environment": "LOCAL_MACHINE"}, "error", "missing-key", "distributed_type"),
        (file("MULTI-GPU"), "error", "invalid-value", "distributed_type"),
        (file("XLA"), "error", "unsupported-setting", "distributed_type"),
        (file(num_procs=2), "error", "unknown-key", "num_procs"),
        (file(processes=0), "error", "invalid-value", "num_processes"),
        (file(num_machines=3), "error", "world-mismatch", "num_processes"),
        (file(machine_rank=1), "error", "conflicting-keys", "machine_rank"),
        (file(gpu_ids="0,1"), "error", "conflicting-keys", "gpu_ids"),
        (
            file(processes=4, fsdp_config=FSDP2, parallelism_config=MESH),
            "error",
            "world-mismatch",
            "parallelism_config",
        ),
        (file(parallelism_config=MESH), "error", "conflicting-keys", "parallelism_config"),
        ({"distributed_type": "FSDP"}, "warning", "missing-key", "num_processes"),
        (file("NO"), "warning", "unused-setting", "num_processes"),
        (file("MULTI_GPU", fsdp_config=FSDP2), "warning", "unused-setting", "fsdp_config"),
        (file(fsdp_config={"fsdp_ofload_params": True}), "warning", "unknown-key", "fsdp_config.fsdp_ofload_params"),
        (file(parallelism_config={"tp_size": 2}), "warning", "unknown-key", "parallelism_config.tp_size"),
        (file(mixed_precision="fp8"), "warning", "untranslated-keys", "mixed_precision"),
        (file(main_process_port=1234), "warning", "untranslated-keys", "main_process_port"),
        (file(dynamo_backend="INDUCTOR"), "warning", "untranslated-keys", "dynamo_backend"),
        (file("MEGATRON_LM"), "warning", "untranslated-keys", "distributed_type"),
        (file("DEEPSPEED"), "warning", "default-clipping", "deepspeed_config.gradient_clipping"),
    ],
)
def test_names_what_is_wrong_or_left_out(data, severity, code, key):
    assert [(finding.severity, finding.code, finding.key) for finding in distcore.check(data)] == [
        (severity, code, key)
    ]


def test_a_deepspeed_file_excludes_the_keys_that_it_holds():
    found = distcore.check(file("DEEPSPEED", deepspeed_config={"deepspeed_config_file": "ds.json", "zero_stage": 3}))
    assert [(finding.severity, finding.key) for finding in found] == [
        ("error", "deepspeed_config.zero_stage"),
        ("warning", "deepspeed_config.deepspeed_config_file"),
    ]


def test_reads_values_as_people_write_them_and_gives_lines(tmp_path):
    path = tmp_path / "default_config.yaml"
    path.write_text('distributed_type: NO\nnum_processes: "1"\nmixed_precision: BF16\nuse_cpu: yes\nfsdp_config:\n')
    assert plan(path).precision == "bf16"
    assert plan(path).resources.accelerator == "cpu"
    path.write_text("distributed_type: fsdp\nnum_processes: 2\nfsdp_config:\n  fsdp_sharding_strategy: FULL_SHRAD\n")
    [finding] = distcore.check(path)
    assert finding.line == 4
    assert "did you mean 'FULL_SHARD'" in finding.message


def test_every_file_of_the_corpus_passes(test_data):
    files = sorted((test_data / "configs" / "accelerate").iterdir())
    assert files
    assert [finding for path in files for finding in distcore.check(path) if finding.severity == "error"] == []


def test_several_ranks_on_accelerate_with_no_backend_get_a_warning(cli, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("def unused():\n    import accelerate")
    assert "unwatched-script" in cli("run", "-n", 2, script).stderr
    assert cli("run", "-n", 2, "--backend", "torch", script).stderr == ""
