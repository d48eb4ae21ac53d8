"""A parameter-server plan as the attributes of a ``fleet.DistributedStrategy``, and the checks of its settings."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import distcore
from distcore_paddle.parameter_server.tables import read_tables, table_configs

if TYPE_CHECKING:
    from distcore_paddle.options import PaddleOptions, PaddlePlan

SERVER_MODES = ("sync", "async", "geo", "heter", "gpubox")
_JOB_OPTIONS = "DISTCORE_PADDLE_JOB_OPTIONS"
_NAME_LISTS = ("dump_fields", "dump_param", "stat_var_names", "local_sparse", "remote_sparse")


def server_settings(plan: PaddlePlan) -> dict[str, Any]:
    options = plan.options
    of_mode: dict[str, dict[str, Any]] = {
        "geo": {"k_steps": options.geo_step},
        "heter": {"heter_worker_device_guard": "gpu"},
        "gpubox": {"use_ps_gpu": 1},
    }
    settings: dict[str, Any] = {
        "a_sync": plan.strategy != "sync",  # first, since assigning it resets k_steps
        "a_sync_configs": {"k_steps": 0, **of_mode.get(plan.strategy or "", {})},
        "trainer_desc_configs": {
            "dump_fields_path": options.dump_fields_path,
            **{name: list(getattr(options, name)) for name in _NAME_LISTS},
        },
        "adam_d2sum": options.adam_d2sum,
        "sparse_table_configs": table_configs(read_tables(options.table_parameters)[0]),
    }
    client = options.fs_client
    if client and client.uri:
        settings["fs_client_param"] = dict(client) | {"passwd": client.passwd or ""}
    return settings


def shared_variables(options: PaddleOptions) -> dict[str, str]:
    """The variable through which ``with_jobs_options`` learns what the job's own config has."""
    shared = {"table_parameters": read_tables(options.table_parameters)[0], "stat_var_names": options.stat_var_names}
    given = {name: value for name, value in shared.items() if value}
    return {_JOB_OPTIONS: json.dumps(given)} if given else {}


def with_jobs_options(plan: PaddlePlan, environ: Mapping[str, str]) -> PaddlePlan:
    """The plan, with the job's table settings and statistics where the script's config does not have those keys.

    PaddleRec's loader drops both from the file, so the dict that its scripts pass never has them.
    """
    shared = json.loads(environ.get(_JOB_OPTIONS, "{}"))
    missing = shared.keys() - plan.options.model_fields_set
    if not missing:
        return plan
    jobs_options = type(plan.options).model_validate(shared)
    options = plan.options.model_copy(update={name: getattr(jobs_options, name) for name in missing})
    return dataclasses.replace(plan, sections={**plan.sections, "paddle": options})


def check_no_server_options(plan: PaddlePlan) -> Iterator[distcore.Finding]:
    """Report the parameter-server options that a collective job has set."""
    for name, value in plan.options:
        if name in plan.options.model_fields_set and value not in (None, "", (), {}):
            is_role = name in ("servers", "heter_workers")
            message = "this is for the parameter-server modes, and the strategy is collective"
            hint = f"remove it, or choose a strategy from {', '.join(SERVER_MODES)}"
            if is_role:
                yield distcore.Finding.error("preset-conflict", f"paddle.{name}", message, hint)
            else:
                yield distcore.Finding.warning("unused-setting", f"paddle.{name}", message, hint)


def check_server_mode(plan: PaddlePlan) -> Iterator[distcore.Finding]:
    mode = plan.strategy
    options = plan.options
    yield from _refuse_collective_keys(plan)
    if mode == "geo" and options.geo_step is None:
        message = "geo needs geo_step, the number of local steps between exchanges"
        yield distcore.Finding.error("missing-key", "paddle.geo_step", message, "set geo_step, to 100 for example")
    elif mode == "geo" and not 0 < (options.geo_step or 0) < 2**31:
        message = f"geo_step must be a positive 32-bit integer, not {options.geo_step}"
        yield distcore.Finding.error("invalid-value", "paddle.geo_step", message, "set it to 100, or use async")
    if mode != "heter" and options.heter_workers:
        message = f"heter_workers is for the strategy heter, not {mode}"
        yield distcore.Finding.error("preset-conflict", "paddle.heter_workers", message, "remove it, or use heter")
    if mode == "gpubox" and plan.resources.accelerator not in ("auto", "gpu"):
        message = f"gpubox keeps its tables on GPUs, but the accelerator is {plan.resources.accelerator}"
        yield distcore.Finding.error("preset-conflict", "resources.accelerator", message, "use a GPU, or async")
    for name, reason, hint in _unused_options(mode, options):
        yield distcore.Finding.warning("unused-setting", f"paddle.{name}", f"this has no effect, since {reason}", hint)


def _unused_options(mode: str | None, options: PaddleOptions) -> Iterator[tuple[str, str, str]]:
    if mode != "geo" and options.geo_step is not None:
        yield "geo_step", f"the strategy is {mode}", "remove geo_step, or use geo"
    if options.fs_client and options.fs_client.model_fields_set and not options.fs_client.uri:
        yield "fs_client", "it has no uri", "set its uri"
    if mode == "geo" and options.table_parameters and not options.local_sparse:
        yield "table_parameters", "geo's servers only add up the trainers' changes", "remove it, or use async"


def _refuse_collective_keys(plan: PaddlePlan) -> Iterator[distcore.Finding]:
    parallel = plan.parallel
    values = {
        "parallel.model_parallel": (parallel.model_parallel, 1),
        "parallel.pipeline_stage": (parallel.pipeline_stage, 1),
        "parallel.context_parallel": (parallel.context_parallel, 1),
        "parallel.micro_batch_num": (parallel.micro_batch_num, parallel.pipeline_stage),
        "parallel.zero_stage": (parallel.zero_stage, 0),
        "batch.accumulation": (plan.batch.accumulation or 1, 1),
        "precision": (plan.precision, "fp32"),
        "gradient_clipping": (plan.gradient_clipping, None),
    }
    for key, (value, neutral) in values.items():
        if value != neutral:
            message = f"Paddle's parameter-server modes do not support {key} (it is {value})"
            hint = f"remove {key}, or use the strategy collective"
            if key == "batch.accumulation" and not plan.is_set(key):
                hint = "remove batch.global_size, which implies it"
            yield distcore.Finding.error("unsupported-setting", key, message, hint)
