"""Pass a plan's settings on to a script that uses Accelerate or the Trainer, and name those that cannot reach it.

Such a script never reads the plan. It sees only the variables that ``accelerate launch`` would export.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import distcore

#: What an Accelerate file itself set, so that the changes made by flags and later files can be told from it.
FILE_SETTINGS = "DISTCORE_ACCELERATE_SETTINGS"
_TRAINING_KEYS = ("strategy", "parallel", "batch", "precision", "gradient_clipping", "collective_timeout")
_DEEPSPEED_FILE = "ACCELERATE_DEEPSPEED_CONFIG_FILE"
_DEEPSPEED_VARIABLES = {
    "parallel.zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "batch.accumulation": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
}
#: The starts of the keys that end up in DeepSpeed's config.
_IN_DEEPSPEED_CONFIG = (
    *("strategy", "batch.", "precision", "gradient_clipping", "deepspeed."),
    *("parallel.zero_stage", "parallel.offload", "parallel.shard_size", "parallel.data_parallel"),
)
_IMPORTS_DISTCORE = re.compile(r"^\s*(import|from) distcore", re.MULTILINE)
_USES_ACCELERATE = re.compile(r"^\s*(import|from) (accelerate|trl)\b|TrainingArguments\b", re.MULTILINE)


def training_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted keys of a config that decide how a model trains, as against where it runs."""
    sections = (*_TRAINING_KEYS, "torch", "deepspeed")
    return {key: value for key, value in _leaves(values) if key.partition(".")[0] in sections and value is not None}


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value


def _changed_keys(plan: distcore.Plan) -> list[str]:
    """The settings that the script does not already get from an Accelerate file."""
    now = training_settings(plan.config.to_dict())
    from_file = json.loads(plan.env.get(FILE_SETTINGS, "{}"))
    if from_file.pop("parallel.optimizer_shard", False):  # a Config stores it under its main name
        from_file["parallel.zero_stage"] = 1
    return sorted(key for key in now.keys() | from_file.keys() if now.get(key) != from_file.get(key))


def _is_passed_on(plan: distcore.Plan, key: str) -> bool:
    if plan.backend != "deepspeed":
        return plan.backend == "torch" and key == "precision"
    if "ACCELERATE_USE_DEEPSPEED" not in plan.env:
        return key.startswith(_IN_DEEPSPEED_CONFIG)
    return not _names_deepspeed_file(plan) and key in ("precision", *_DEEPSPEED_VARIABLES)


def _names_deepspeed_file(plan: distcore.Plan) -> bool:
    return plan.env.get(_DEEPSPEED_FILE, "none") != "none"


def rank_variables(strategy: distcore.Strategy) -> dict[str, str]:
    """What ``distcore run`` exports for such a script, over the variables of an Accelerate file."""
    plan = strategy.plan
    variables = {}
    changed = [key for key in _changed_keys(plan) if _is_passed_on(plan, key)]
    if "precision" in changed:
        variables["ACCELERATE_MIXED_PRECISION"] = "no" if plan.precision == "fp32" else plan.precision
    if plan.backend == "deepspeed":
        if "ACCELERATE_USE_DEEPSPEED" in plan.env:
            values = (plan.parallel.zero_stage, plan.batch.accumulation, plan.gradient_clipping or 0.0)
            pairs = zip(_DEEPSPEED_VARIABLES.items(), values, strict=True)
            variables |= {name: str(value) for (key, name), value in pairs if key in changed}
        else:  # Accelerate takes the JSON itself in place of a path
            variables |= {"ACCELERATE_USE_DEEPSPEED": "true", _DEEPSPEED_FILE: json.dumps(_deepspeed_config(strategy))}
    if FILE_SETTINGS not in plan.env:  # any such variable is then the user's own
        variables = {name: value for name, value in variables.items() if name not in {**os.environ, **plan.env}}
    if plan.backend == "deepspeed":  # only for DeepSpeed, Accelerate lets the script import from the working folder
        inherited = plan.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [inherited, os.getcwd()]))
    return variables


def _deepspeed_config(strategy: distcore.Strategy) -> dict[str, Any]:
    """The backend's own config, with the batch sizes that the plan lacks left for the script to fill in."""
    plan = strategy.plan
    config = dict(distcore.expand(strategy.describe()))
    if plan.batch.global_size is None:
        config |= {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
        if not plan.is_set("batch.accumulation"):
            config["gradient_accumulation_steps"] = "auto"
    return config


def check_script(
    plan: distcore.Plan, path: str, arguments: Sequence[str], flag_keys: Collection[str]
) -> list[distcore.Finding]:
    """Warn of the settings that the script at ``path`` would not get."""
    try:
        with open(path, errors="replace") as file:
            source = file.read()
    except (OSError, ValueError):
        return []
    if not source or _IMPORTS_DISTCORE.search(source):
        return []
    has_own_file = any(word.partition("=")[0] == "--deepspeed" for word in arguments)
    if not (has_own_file or FILE_SETTINGS in plan.env or _USES_ACCELERATE.search(source)):
        return []
    script = os.path.basename(path)
    if has_own_file or _names_deepspeed_file(plan):
        # The same file is usually among the configs too, and the plan does not say which keys came from it.
        message = f"{script} reads its own DeepSpeed file, so --set and --strategy do not change how it trains"
        finding = distcore.Finding.warning("script-ignores-setting", "", message, "make the change in that file")
        return [finding] if {*_TRAINING_KEYS, "deepspeed"} & set(flag_keys) else []
    findings = []
    if plan.backend is None and plan.world_size > 1:
        message = f"where Accelerate finds no GPU, each rank of {script} trains alone, and only a backend notices that"
        findings.append(distcore.Finding.warning("unwatched-script", "backend", message, "pass --backend torch"))
    lost = [key for key in _changed_keys(plan) if not _is_passed_on(plan, key)]
    if not lost:
        return findings
    message = f"{script} takes its settings from Accelerate, and does not get these: {', '.join(lost)}"
    hint = "set them in Accelerate's file or in the script's arguments, or move the script to the Engine"
    return [*findings, distcore.Finding.warning("script-ignores-setting", lost[0], message, hint)]
