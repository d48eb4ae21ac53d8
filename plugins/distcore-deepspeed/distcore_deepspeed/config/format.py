"""DeepSpeed's own JSON file as a distcore config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import distcore
from distcore import Finding
from distcore_deepspeed.config import settings
from distcore_deepspeed.config.settings import AUTO, BATCH_KEYS, ZERO, look_up

_TYPICAL_KEYS = {ZERO, "train_batch_size", "train_micro_batch_size_per_gpu", "steps_per_print", "wall_clock_breakdown"}
#: Blocks whose names other tools use as well, with a key that DeepSpeed's has.
_SHARED_BLOCKS = {"fp16": "enabled", "bf16": "enabled", "bfloat16": "enabled", "tensor_parallel": "autotp_size"}
_OUR_SECTIONS = {"parallel", "batch", "resources", "strategy", "deepspeed"}


class DeepSpeedJson(distcore.Format):
    """Settings that the plan has move into it, so that flags override them. The rest stay in ``deepspeed.config``."""

    name = "deepspeed"
    allows_repeated_keys = False

    def recognises(self, data: Mapping[str, Any]) -> bool:
        if _OUR_SECTIONS & data.keys():
            return False
        if any(look_up(data, f"{block}.{key}") is not None for block, key in _SHARED_BLOCKS.items()):
            return True
        # A training script's own arguments often have one of these names, among many that DeepSpeed lacks.
        if not ({"gradient_accumulation_steps", *_TYPICAL_KEYS} & data.keys()):
            return False
        from distcore_deepspeed.config.keys import KEYS, REMOVED

        is_certain = ZERO in data or "train_micro_batch_size_per_gpu" in data
        return is_certain or 2 * len(data.keys() & {*KEYS, *REMOVED}) >= len(data)

    def read(self, data: Mapping[str, Any]) -> distcore.Translation:
        from distcore_deepspeed.config.keys import read_keys

        config, problems = read_keys(data)
        translator = _Translator(config)
        # Unknown keys stay in the config, where the backend's check finds them; invalid values do not.
        translator.findings += [problem for problem in problems if problem.code == "invalid-value"]
        if not any(data.get(BATCH_KEYS[name]) is not None for name in ("global_size", "micro_size")):
            message = "no batch size is given, and DeepSpeed refuses the file as it is; distcore's dict has a size of 1"
            hint = "set train_batch_size or train_micro_batch_size_per_gpu"
            translator.findings.append(Finding.warning("missing-key", "train_batch_size", message, hint))
        translator.take_layout()
        translator.take_batch()
        translator.take_precision()
        translator.take_clipping(is_written="gradient_clipping" in data)
        return distcore.Translation(
            values={"backend": "deepspeed", **translator.values, "deepspeed": {"config": config}},
            findings=translator.findings,
            origins={"deepspeed.config": "", **translator.origins},
        )


class _Translator:
    """Moves settings out of DeepSpeed's dict, under distcore's keys."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        self.findings: list[Finding] = []

    def _set(self, ours: str, value: Any, theirs: str) -> None:
        self.values[ours] = value
        self.origins[ours] = theirs

    def _pop(self, key: str) -> Any:
        """The value, unless it is "auto", which stays where it is."""
        if look_up(self._config, key) in (None, AUTO):
            return None
        block, _, name = key.rpartition(".")
        return (look_up(self._config, block) if block else self._config).pop(name)

    def take_layout(self) -> None:
        for name, key in settings.DEGREE_KEYS.items():
            if look_up(self._config, key) not in (None, AUTO, 0, 1):
                self._set(f"parallel.{name}", self._pop(key), key)
        if "parallel.context_parallel" in self.values and isinstance(self._config.get("data_parallel_size"), int):
            self._set("parallel.data_parallel", self._config["data_parallel_size"], "data_parallel_size")
        stage = self._pop(f"{ZERO}.stage")
        if stage is not None:
            self._set("parallel.zero_stage", stage, f"{ZERO}.stage")
        offload = settings.effective_offload(self._config, stage or 0)
        if offload != "none":
            self._set("parallel.offload", offload, f"{ZERO}.{next(iter(settings.offload_devices(self._config)))}")

    def take_batch(self) -> None:
        for name, key in BATCH_KEYS.items():
            value = self._pop(key)
            if value is not None:
                self._set(f"batch.{name}", value, key)
        total = self.values.get("batch.global_size")
        copies = self.values.get("parallel.model_parallel", 1)
        if total and total % copies:
            message = (
                f"DeepSpeed counts each of {copies} tensor-parallel ranks, but {total} is not a multiple of {copies}"
            )
            hint = f"set train_batch_size to {total + -total % copies}"
            self.findings.append(Finding.error("batch-mismatch", BATCH_KEYS["global_size"], message, hint))
        if total:
            self.values["batch.global_size"] = None if total % copies else total // copies
        if "parallel.pipeline_stage" in self.values and "batch.accumulation" in self.values:
            # DeepSpeed sends all of a step's micro-batches through the pipeline in one pass.
            self._set("parallel.micro_batch_num", self.values["batch.accumulation"], BATCH_KEYS["accumulation"])
            self.values["batch.accumulation"] = 1

    def take_precision(self) -> None:
        switches = settings.precision_switches(self._config)
        autocast = settings.autocast_precision(self._config)
        if autocast:
            self._set("precision", autocast, "torch_autocast.dtype")
        chosen = [name for name, key in switches.items() if look_up(self._config, key) is True]
        if len(chosen) > 1:
            message = "fp16 and bf16 are both enabled"
            self.findings.append(Finding.error("conflicting-keys", switches["bf16"], message, "enable one of them"))
        for name in chosen:
            self._set("precision", name, switches[name])
        if not autocast:
            if {look_up(self._config, key) for key in switches.values()} - {None} == {False}:
                self.values["precision"] = "fp32"
            for key in switches.values():
                self._pop(key)

    def take_clipping(self, is_written: bool) -> None:
        if not is_written:
            self.values["gradient_clipping"] = 1.0
            message = "gradient_clipping is not set, so DeepSpeed clips at 1.0, where distcore's own default is none"
            hint = 'write "gradient_clipping": 1.0 to keep that, or 0 for no clipping'
            self.findings.append(Finding.warning("default-clipping", "gradient_clipping", message, hint))
        elif self._config.get("gradient_clipping") != AUTO:
            self.values["gradient_clipping"] = self._pop("gradient_clipping") or None
