"""Accelerate's settings under distcore's keys."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import distcore
from distcore import Finding
from distcore_torch.accelerate.keys import DEVICES, SAGEMAKER, File
from distcore_torch.accelerate.overrides import FILE_SETTINGS, training_settings
from distcore_torch.accelerate.variables import variables

_STAGES = {"FULL_SHARD": 3, "SHARD_GRAD_OP": 2, "NO_SHARD": 0, "HYBRID_SHARD": 3, "HYBRID_SHARD_ZERO2": 2}
_TYPE_OF_SECTION = {"fsdp_config": "FSDP", "deepspeed_config": "DEEPSPEED", "megatron_lm_config": "MEGATRON_LM"}
_MEGATRON = {
    "tp_degree": "parallel.model_parallel",
    "pp_degree": "parallel.pipeline_stage",
    "num_micro_batches": "parallel.micro_batch_num",
    "context_parallel_size": "parallel.context_parallel",
    "expert_model_parallel_size": "parallel.expert_parallel",
    "use_distributed_optimizer": "parallel.optimizer_shard",
    "gradient_clipping": "gradient_clipping",
}


class Translator:
    """Turns one Accelerate file into the keys of a config, and findings about what it cannot carry over."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        file = File(data)
        self._file = file
        self._top = file.top
        self._findings = file.findings
        self._kind = file.top.get("distributed_type", "")
        self._values: dict[str, Any] = {"backend": "deepspeed" if self._kind == "DEEPSPEED" else "torch"}
        self._origins = {"backend": "distributed_type"}
        #: Keys that only a script on Accelerate applies, through its variables.
        self._accelerate_only: list[str] = []
        if data.get("distributed_type") in (None, ""):
            self._error("missing-key", "distributed_type", "Accelerate requires this key", "set it, to NO for example")

    def translate(self) -> distcore.Translation:
        if self._kind:
            self._translate_processes()
            self._translate_devices()
            precision = self._translate_precision()
            translators = {
                "FSDP": self._translate_fsdp,
                "DEEPSPEED": self._translate_deepspeed,
                "MEGATRON_LM": self._translate_megatron,
            }
            translators.get(self._kind, lambda: None)()
            self._translate_parallelism()
            settings = json.dumps(training_settings(self._values))
            self._values["env"] = variables(self._file, self._kind, precision) | {FILE_SETTINGS: settings}
            self._report_other_keys()
        return distcore.Translation(values=self._values, findings=self._findings, origins=self._origins)

    def _set(self, key: str, value: Any, origin: str) -> None:
        self._values[key] = value
        self._origins[key] = origin

    def _error(self, code: str, key: str, message: str, hint: str) -> None:
        self._findings.append(Finding.error(code, key, message, hint))

    def _warn_ignored(self, key: str, reason: str, hint: str = "remove it") -> None:
        self._findings.append(Finding.warning("unused-setting", key, f"Accelerate ignores this {reason}", hint))

    def _warn_untranslated(self, keys: Sequence[str], message: str, hint: str) -> None:
        if keys:
            self._findings.append(Finding.warning("untranslated-keys", keys[0], f"{message}: {', '.join(keys)}", hint))

    def _translate_processes(self) -> None:
        processes = self._top.get("num_processes")
        machines = self._top.get("num_machines", 1)
        is_sagemaker = self._top.get("compute_environment") == "AMAZON_SAGEMAKER"
        if self._top.get("machine_rank", 0) >= machines:
            message = f"machine_rank is {self._top['machine_rank']}, but num_machines is {machines}"
            self._error("conflicting-keys", "machine_rank", message, f"number the machines from 0 to {machines - 1}")
        if self._kind == "NO" and not is_sagemaker:
            if max(processes or 1, machines) > 1:
                key = "num_processes" if (processes or 1) > 1 else "num_machines"
                self._warn_ignored(
                    key, "and starts one process, as distributed_type is NO", "set it to MULTI_GPU or FSDP"
                )
            processes = 1
            machines = 1
        self._set("resources.nodes", machines, "num_machines")
        if processes is None:
            if not (is_sagemaker or any(finding.key == "num_processes" for finding in self._findings)):
                message = "the number of processes is left to the command line"
                self._findings.append(Finding.warning("missing-key", "num_processes", message, "set it, or pass -n"))
        elif processes % machines:
            below = processes // machines * machines
            message = f"{processes} processes do not split evenly over {machines} machines; Accelerate starts {below}"
            nearest = " or ".join(str(count) for count in (below, below + machines) if count)
            self._error("world-mismatch", "num_processes", message, f"set num_processes, the total, to {nearest}")
        else:
            self._set("resources.procs_per_node", processes // machines, "num_processes")

    def _translate_devices(self) -> None:
        kind = self._kind
        wants_cpu = self._top.get("use_cpu")
        if kind in ("XLA", "MODEL_PARALLEL"):
            hint = "keep this job on accelerate launch"
            self._error("unsupported-setting", "distributed_type", f"no backend runs {kind}", hint)
        elif kind == "MULTI_CPU" or (kind == "NO" and wants_cpu):
            self._set("resources.accelerator", "cpu", "use_cpu")
        elif wants_cpu:
            self._warn_ignored(
                "use_cpu", f"where distributed_type is {kind}", "use MULTI_CPU, or pass --accelerator cpu"
            )
        if kind in DEVICES and DEVICES[kind][0]:
            self._set("resources.accelerator", DEVICES[kind][0], "distributed_type")
        ids = self._top.get("gpu_ids", "all")
        wanted = self._values.get("resources.procs_per_node", 1)
        count = len(ids.split(","))
        if ids.lower() != "all" and kind != "MULTI_CPU" and count < wanted:
            message = f"{count} device(s) are too few for {wanted} processes on each machine"
            self._error("conflicting-keys", "gpu_ids", message, f"list {wanted} devices, or write all")

    def _translate_precision(self) -> str:
        key = "fp16" if self._top.get("fp16") and "mixed_precision" not in self._top else "mixed_precision"
        precision: str = "fp16" if key == "fp16" else self._top.get(key, "no")
        if key in self._top:
            self._set("precision", {"no": "fp32", "fp8": "bf16"}.get(precision, precision), key)
        if precision == "fp8":
            message = (
                "only a script on Accelerate gets fp8; the plan has bf16, which Accelerate uses outside fp8 layers"
            )
            self._findings.append(Finding.warning("untranslated-keys", key, message, "for the Engine, write bf16"))
        elif self._file.sections["fp8_config"]:
            self._warn_ignored("fp8_config", "section unless mixed_precision is fp8")
        return precision

    def _translate_fsdp(self) -> None:
        fsdp = self._file.sections["fsdp_config"]

        def key(name: str) -> str:
            return self._file.key("fsdp_config", name)

        is_fsdp2 = fsdp.get("version") == 2
        reshard = fsdp.get("reshard_after_forward", True)
        sharding = fsdp.get("sharding_strategy", "FULL_SHARD")
        if is_fsdp2 and not isinstance(reshard, bool):
            self._error("invalid-value", key("reshard_after_forward"), "FSDP 2 takes no strategy's name", "write true")
        stage = _STAGES[sharding]
        if is_fsdp2:
            stage = 3 if reshard else 2
        self._set("parallel.zero_stage", stage, key("reshard_after_forward" if is_fsdp2 else "sharding_strategy"))
        if is_fsdp2 and "sharding_strategy" in fsdp and (_STAGES[sharding] != stage or "HYBRID" in sharding):
            self._warn_ignored(
                key("sharding_strategy"), "in FSDP 2", "use fsdp_reshard_after_forward and parallelism_config"
            )
        if not is_fsdp2 and "reshard_after_forward" in fsdp and reshard not in (sharding, stage == 3):
            self._warn_ignored(
                key("reshard_after_forward"), f"in FSDP 1, and uses {sharding}", "set fsdp_sharding_strategy"
            )
        procs = self._values.get("resources.procs_per_node")
        if not is_fsdp2 and "HYBRID" in sharding and procs:
            self._set("parallel.shard_size", procs, key("sharding_strategy"))
        if fsdp.get("cpu_ram_efficient_loading", True) and not fsdp.get("sync_module_states", True):
            message = "fsdp_cpu_ram_efficient_loading, which is on by default, needs it"
            self._error("conflicting-keys", key("sync_module_states"), message, "set it to true")
        if fsdp.get("offload_params") and stage:
            self._set("parallel.offload", "cpu", key("offload_params"))
        if fsdp.get("activation_checkpointing"):
            self._set("torch.recompute", True, key("activation_checkpointing"))
        policy = fsdp.get("auto_wrap_policy", "NO_WRAP")
        classes = fsdp.get("transformer_layer_cls_to_wrap")
        if policy == "TRANSFORMER_BASED_WRAP" and classes:
            self._set("torch.units", classes.replace(",", " ").split(), key("transformer_layer_cls_to_wrap"))
        passed = {
            "auto_wrap_policy": policy == "SIZE_BASED_WRAP" or fsdp.get("auto_wrap_policy") == "NO_WRAP",
            "offload_params": fsdp.get("offload_params") and not stage,
            "backward_prefetch": fsdp.get("backward_prefetch", "BACKWARD_PRE") != "BACKWARD_PRE",
            "state_dict_type": fsdp.get("state_dict_type", "SHARDED_STATE_DICT") != "SHARDED_STATE_DICT",
            **{name: fsdp.get(name) for name in ("forward_prefetch", "ignored_modules")},
            "activation_checkpointing_offload": fsdp.get("activation_checkpointing_offload"),
        }
        self._accelerate_only += [key(name) for name, differs in passed.items() if differs]

    def _translate_deepspeed(self) -> None:
        given = self._file.sections["deepspeed_config"]

        def key(name: str) -> str:
            return self._file.key("deepspeed_config", name)

        self._accelerate_only += [key(name) for name in ("deepspeed_moe_layer_cls_names",) if name in given]
        path = given.get("deepspeed_config_file", "none")
        if path != "none":
            own = [key(name) for name in given if not name.startswith(("deepspeed_", "zero3_init"))]
            if "mixed_precision" in self._top:
                own.append("mixed_precision")
            for clash in own:
                message = "Accelerate refuses this key beside deepspeed_config_file"
                self._error("conflicting-keys", clash, message, f"move the setting into {path}")
            message = f"the ZeRO stage, batch sizes and precision are in {path}, which is not part of this plan"
            hint = f"add it after this file: -c {path}"
            self._findings.append(Finding.warning("untranslated-keys", key("deepspeed_config_file"), message, hint))
            return
        stage = given.get("zero_stage", 2)
        self._set("parallel.zero_stage", stage, key("zero_stage"))
        steps = given.get("gradient_accumulation_steps", "auto")
        if steps != "auto":
            self._set("batch.accumulation", steps, key("gradient_accumulation_steps"))
        norm = given.get("gradient_clipping", "auto")
        if norm == "auto":
            norm = 1.0
            message = "it is not set, so Accelerate clips at 1.0, where distcore's own default is none"
            hint = "write gradient_clipping: 1.0 to keep that, or 0 for no clipping"
            self._findings.append(Finding.warning("default-clipping", key("gradient_clipping"), message, hint))
        self._set("gradient_clipping", norm or None, key("gradient_clipping"))
        zero = "deepspeed.config.zero_optimization"
        for block, lowest_stage in (("offload_optimizer", 1), ("offload_param", 3)):
            device = given.get(f"{block}_device", "none")
            if device != "none" and stage < lowest_stage:
                self._warn_ignored(key(f"{block}_device"), f"at ZeRO stage {stage}", "use zero_stage 3, or write none")
            elif device != "none":
                self._set(f"{zero}.{block}.device", device, key(f"{block}_device"))
                folder = given.get(f"{block}_nvme_path")
                if device == "nvme" and folder:
                    self._set(f"{zero}.{block}.nvme_path", folder, key(f"{block}_nvme_path"))
                if self._values.get("parallel.offload") != "nvme":  # below stage 3, DeepSpeed reads nvme as cpu
                    self._set("parallel.offload", device if stage == 3 else "cpu", key(f"{block}_device"))
        if given.get("zero3_save_16bit_model"):
            self._set(f"{zero}.stage3_gather_16bit_weights_on_model_save", True, key("zero3_save_16bit_model"))

    def _translate_megatron(self) -> None:
        given = {"gradient_clipping": 1.0} | self._file.sections["megatron_lm_config"]
        if given.get("pp_degree", 1) == 1:
            given.pop("num_micro_batches", None)
        for name in given.keys() & _MEGATRON.keys():
            self._set(_MEGATRON[name], given[name] or None, self._file.key("megatron_lm_config", name))
        left = [self._file.key("megatron_lm_config", name) for name in given if name not in _MEGATRON]
        message = "the plan has these degrees on torch's own parallelism, and Megatron-LM is not set up"
        self._warn_untranslated(
            ["distributed_type", *left], message, "to train with Megatron-LM, keep accelerate launch"
        )

    def _translate_parallelism(self) -> None:
        given = self._file.sections["parallelism_config"]
        section = "parallelism_config"
        size = {axis: given.get(f"{axis}_size", 1) for axis in ("dp_replicate", "dp_shard", "tp", "cp", "sp")}
        key = {axis: self._file.key(section, f"{axis}_size") for axis in size}
        is_fsdp2 = self._kind == "FSDP" and self._file.sections["fsdp_config"].get("version") == 2
        total = math.prod(size.values())
        processes = self._top.get("num_processes")
        if total == 1 or any(finding.key.startswith(section) for finding in self._errors()):
            return
        if self._kind in ("NO", "MULTI_CPU", "MEGATRON_LM") or (self._kind == "FSDP" and not is_fsdp2):
            message = "this needs FSDP 2, DeepSpeed or several GPUs"
            hint = "use FSDP with fsdp_version: 2"
            self._error("conflicting-keys", section, message, hint)
        elif size["sp"] > 1 and (size["cp"] > 1 or self._kind != "DEEPSPEED"):
            self._error("conflicting-keys", key["sp"], "it needs DEEPSPEED, and a cp_size of 1", "use cp_size alone")
        elif size["cp"] > 1 and size["dp_replicate"] > 1 and size["dp_shard"] == 1:
            message = "Accelerate refuses context parallelism over replicas that are not sharded"
            self._error("conflicting-keys", key["cp"], message, "move dp_replicate_size to dp_shard_size")
        elif is_fsdp2 and size["dp_shard"] == size["cp"] == 1:
            self._error("conflicting-keys", key["dp_shard"], "FSDP has no ranks to shard over", "set it to 2 or more")
        elif size["sp"] == 1 and processes not in (None, total):
            equation = " x ".join(f"{axis} ({count})" for axis, count in size.items() if axis != "sp")
            message = f"num_processes ({processes}) is not {equation} = {total}"
            self._error("world-mismatch", section, message, f"set num_processes to {total}, or change a size")
        else:
            context = "sp" if size["sp"] > 1 else "cp"
            self._set("parallel.model_parallel", size["tp"], key["tp"])
            self._set("parallel.context_parallel", size[context], key[context])
            if context == "cp":  # DeepSpeed's sequence parallelism leaves the rest of the world to data
                self._set("parallel.data_parallel", size["dp_replicate"] * size["dp_shard"], key["dp_shard"])
            if is_fsdp2:
                self._set("parallel.shard_size", size["dp_shard"], key["dp_shard"])
            tuning = [name for name in given if name.startswith(f"{context}_") and not name.endswith(("size", "end"))]
            self._accelerate_only += [self._file.key(section, name) for name in tuning if size[context] > 1]

    def _errors(self) -> list[Finding]:
        return [finding for finding in self._findings if finding.severity == "error"]

    def _report_other_keys(self) -> None:
        top = self._top
        sections = self._file.sections
        for section, kind in _TYPE_OF_SECTION.items():
            if sections[section] and kind != self._kind:
                self._warn_ignored(section, f"section where distributed_type is {self._kind}", f"set it to {kind}")
        if "ACCELERATE_DYNAMO_BACKEND" in self._values["env"]:
            self._accelerate_only.append("dynamo_backend" if "dynamo_backend" in top else "dynamo_config")
        self._accelerate_only += [key for key in ("debug", "enable_cpu_affinity") if top.get(key)]
        self._warn_untranslated(
            self._accelerate_only, "a script on Accelerate gets these, and the Engine does not", "see the torch backend"
        )
        location_keys = ["main_process_port"] if top.get("main_process_port") else []
        if top.get("num_machines", 1) > 1:
            location_keys += [key for key in ("main_process_ip", "machine_rank", "rdzv_backend") if key in top]
        launchers = [name for name in sections["deepspeed_config"] if name.endswith(("hostfile", "filter", "launcher"))]
        location_keys += [
            f"deepspeed_config.{name}" for name in launchers if top.get("num_machines", 1) > 1 or "_f" in name
        ]
        location_keys += ["mpirun_config"] if sections["mpirun_config"] else []
        hint = "a cluster supplies them; elsewhere, pass --main-address, --main-port and --node-rank to distcore run"
        self._warn_untranslated(location_keys, "these say where the job runs, and are not applied", hint)
        hint = "give them in a sagemaker section, for distcore submit --to sagemaker"
        self._warn_untranslated(
            [key for key in SAGEMAKER if key in top], "these describe a SageMaker job, and are not applied", hint
        )
