"""Accelerate's keys, and how to read their values."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import distcore
from distcore import Finding, as_boolean

Reader = Callable[[Any], Any]
SHARDING = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
#: For each type that names a kind of device, distcore's word for it, and the variable that chooses among them.
DEVICES = {
    "MULTI_GPU": ("gpu", "CUDA_VISIBLE_DEVICES"),
    "MULTI_XPU": ("xpu", "ZE_AFFINITY_MASK"),
    "MULTI_NPU": ("npu", "ASCEND_RT_VISIBLE_DEVICES"),
    "MULTI_MLU": (None, "MLU_VISIBLE_DEVICES"),
    "MULTI_SDAA": (None, "SDAA_VISIBLE_DEVICES"),
    "MULTI_MUSA": (None, "MUSA_VISIBLE_DEVICES"),
    "MULTI_HPU": (None, "HABANA_VISIBLE_MODULES"),
    "MULTI_NEURON": (None, "NEURON_RT_VISIBLE_CORES"),
}
_TYPES = ("NO", "MULTI_CPU", *DEVICES, "DEEPSPEED", "FSDP", "XLA", "MEGATRON_LM", "DATA_PARALLEL", "MODEL_PARALLEL")
#: Keys that only earlier releases of Accelerate wrote.
_RETIRED = ("ipex_config", "tp_config")


def _anything(value: Any) -> Any:
    return value


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str | int | bool) for item in value):
        return ",".join(map(str, value))
    if not isinstance(value, str | int | float):
        raise ValueError("expected text")
    return str(value).strip()


def _integer(lowest: int, highest: int | None = None) -> Reader:
    def read(value: Any) -> int:
        number = distcore.as_integer(value)
        if number < lowest or number > (highest or number):
            raise ValueError(f"expected a number from {lowest} {f'to {highest}' if highest else 'up'}, got {number}")
        return number

    return read


def _choice(*names: str, **spellings: str) -> Reader:
    meanings = {name.lower(): name for name in names} | spellings

    def read(value: Any) -> str:
        word = _text(value).lower().removesuffix("-mixed")
        if word not in meanings:
            guess = distcore.did_you_mean(word, [name.lower() for name in names])
            guess = re.sub(r"\w+", lambda found: meanings.get(found[0], found[0]), guess)  # in Accelerate's own case
            raise ValueError(f"{_text(value)[:60]!r} is not known; {guess}")
        return meanings[word]

    return read


def _or_auto(reader: Reader) -> Reader:
    return lambda value: "auto" if str(value).strip().lower() == "auto" else reader(value)


def _norm(value: Any) -> float:
    norm = distcore.as_number(value)
    if norm < 0:
        raise ValueError(f"expected a positive number, or 0 for no clipping, got {norm}")
    return norm


def _reshard(value: Any) -> bool | str:
    try:
        return as_boolean(value)
    except ValueError:
        return str(_sharding(value))


def _texts(names: str) -> dict[str, Reader]:
    return dict.fromkeys(names.split(), _text)


def _flags(names: str) -> dict[str, Reader]:
    return dict.fromkeys(names.split(), as_boolean)


_count = _integer(1)
_sharding = _choice(*SHARDING, **{str(number): name for number, name in enumerate(SHARDING, 1)})
_offload = _choice("none", "cpu", "nvme", no="none", false="none")
#: For each section: the prefix of its keys, whether Accelerate adds a missing one, and the keys.
SECTIONS: dict[str, tuple[str, bool, dict[str, Reader]]] = {
    "fsdp_config": (
        "fsdp_",
        True,
        {
            "version": _integer(1, 2),
            "sharding_strategy": _sharding,
            "reshard_after_forward": _reshard,
            "auto_wrap_policy": _choice("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"),
            "backward_prefetch": _choice("BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"),
            "state_dict_type": _choice("FULL_STATE_DICT", "LOCAL_STATE_DICT", "SHARDED_STATE_DICT"),
            "min_num_params": lambda value: _integer(0)(distcore.as_number(value)),
            **_texts("transformer_layer_cls_to_wrap ignored_modules"),
            **_flags("offload_params forward_prefetch use_orig_params cpu_ram_efficient_loading sync_module_states"),
            **_flags("activation_checkpointing activation_checkpointing_offload"),
        },
    ),
    "deepspeed_config": (
        "",
        False,
        {
            "zero_stage": _integer(0, 3),
            "gradient_accumulation_steps": _or_auto(_count),
            "gradient_clipping": _or_auto(_norm),
            "offload_optimizer_device": _offload,
            "offload_param_device": _offload,
            **_flags("zero3_init_flag zero3_save_16bit_model"),
            **_texts("offload_optimizer_nvme_path offload_param_nvme_path deepspeed_config_file deepspeed_hostfile"),
            **_texts("deepspeed_exclusion_filter deepspeed_inclusion_filter deepspeed_multinode_launcher"),
            **_texts("deepspeed_moe_layer_cls_names"),
        },
    ),
    "parallelism_config": (
        "parallelism_config_",
        False,
        {
            **dict.fromkeys(("dp_replicate_size", "dp_shard_size", "tp_size", "cp_size", "sp_size"), _count),
            "cp_backend": _choice("torch"),
            "sp_backend": _choice("deepspeed"),
            "cp_comm_strategy": _choice("allgather", "alltoall"),
            "sp_seq_length": _count,
            "sp_seq_length_is_variable": as_boolean,
            "sp_attn_implementation": _text,
        },
    ),
    "megatron_lm_config": (
        "megatron_lm_",
        False,
        {
            **dict.fromkeys(("tp_degree", "pp_degree", "num_micro_batches"), _count),
            **dict.fromkeys(("context_parallel_size", "expert_model_parallel_size"), _count),
            "gradient_clipping": _norm,
            "use_distributed_optimizer": as_boolean,
        },
    ),
    "dynamo_config": ("dynamo_", True, {}),
    "fp8_config": ("fp8_", True, {}),
    "mpirun_config": ("mpirun_", False, {}),
}
#: Sections whose other keys are passed on for Accelerate to check.
_UNCHECKED_SECTIONS = ("megatron_lm_config", "dynamo_config", "fp8_config", "mpirun_config")
SAGEMAKER = (
    *("ec2_instance_type", "iam_role_name", "image_uri", "profile", "region", "base_job_name", "pytorch_version"),
    *("transformers_version", "py_version", "sagemaker_inputs_file", "sagemaker_metrics_file", "additional_args"),
)
_TOP: dict[str, Reader] = {
    "compute_environment": _choice("LOCAL_MACHINE", "AMAZON_SAGEMAKER"),
    "distributed_type": _choice(*_TYPES, false="NO", tpu="XLA"),
    "mixed_precision": _choice(
        *("no", "fp16", "bf16", "fp8"), false="no", fp32="no", float16="fp16", bfloat16="bf16", **{"16": "fp16"}
    ),
    "num_processes": lambda value: None if value == -1 else _count(value),
    "num_machines": _count,
    "machine_rank": _integer(0),
    "main_process_port": _integer(0, 65535),
    **_flags("use_cpu debug same_network enable_cpu_affinity fp16"),
    **_texts("gpu_ids main_process_ip rdzv_backend main_training_function dynamo_backend"),
    **dict.fromkeys(("downcast_bf16", "command_file", "commands", "tpu_name", "tpu_zone", "tpu_vm"), _anything),
    **dict.fromkeys(("tpu_env", "tpu_use_cluster", "tpu_use_sudo"), _anything),
}


class File:
    """The file's valid values: ``top``, and each of ``sections`` without its prefix. Null is left out."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.findings: list[Finding] = []
        self.top: dict[str, Any] = {}
        self.sections: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
        self._written: dict[tuple[str, str], str] = {}
        is_sagemaker = str(data.get("compute_environment")).strip().upper() == "AMAZON_SAGEMAKER"
        readers = _TOP | dict.fromkeys(SAGEMAKER if is_sagemaker else (), _anything)
        for key, value in data.items():
            if key in SECTIONS:
                self._read_section(key, value)
            elif key in readers:
                self._read(self.top, key, key, readers[key], value)
            elif key in _RETIRED:
                message = "only earlier releases of Accelerate know this key, and it is not applied"
                self.findings.append(Finding.warning("unused-setting", key, message, "remove it"))
            else:
                hint = _hint_for_unknown(key, [*readers, *SECTIONS])
                self.findings.append(Finding.error("unknown-key", key, "Accelerate refuses this unknown key", hint))

    def key(self, section: str, name: str) -> str:
        """The dotted key, as the file spells it."""
        return self._written.get((section, name), f"{section}.{SECTIONS[section][0]}{name}")

    def _read_section(self, section: str, values: Any) -> None:
        prefix, adds_prefix, readers = SECTIONS[section]
        if not isinstance(values, Mapping | None):
            hint = f"indent its keys under '{section}:'"
            self.findings.append(Finding.error("invalid-value", section, "expected a mapping of keys", hint))
            return
        for written, value in (values or {}).items():
            name = written.removeprefix(prefix)
            key = f"{section}.{written}"
            if (adds_prefix or written.startswith(prefix)) and (name in readers or section in _UNCHECKED_SECTIONS):
                self._written[section, name] = key
                self._read(self.sections[section], name, key, readers.get(name, _text), value)
            else:
                hint = distcore.did_you_mean(prefix + name, [prefix + known for known in readers] or [prefix + name])
                self.findings.append(Finding.warning("unknown-key", key, "Accelerate ignores this unknown key", hint))

    def _read(self, into: dict[str, Any], name: str, key: str, reader: Reader, value: Any) -> None:
        try:
            read = None if value in (None, "") else reader(value)
            if read is not None:
                into[name] = read
        except ValueError as error:
            self.findings.append(Finding.error("invalid-value", key, str(error), f"correct {key}"))


def _hint_for_unknown(key: str, names: Sequence[str]) -> str:
    for section, (prefix, _, readers) in SECTIONS.items():
        if key.startswith(prefix) and key.removeprefix(prefix) in readers:
            return f"indent it under '{section}:'"
    return distcore.did_you_mean(key, names)
