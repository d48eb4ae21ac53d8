"""Model and optimizer in DeepSpeed's own format, through its universal one where the world has changed."""

from __future__ import annotations

import argparse
import contextlib
import io
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import deepspeed
import torch
from deepspeed.checkpoint import ds_to_universal
from deepspeed.pipe import PipelineModule

import distcore
from distcore_deepspeed import internals

#: A pipeline stage's number, the model's shapes, and the names in each of the optimizer's groups.
Summary = dict[str, Any]
#: Gives a block whose failure on one rank is raised on all.
Together = Callable[[str], contextlib.AbstractContextManager[None]]
VERSION = 1
_TAG = "deepspeed"
_ADAM_STATE = {"exp_avg", "exp_avg_sq"}


def save(strategy: distcore.Strategy, engine: Any, folder: Path, summary: Summary) -> None:
    if strategy.plan.parallel.offload == "nvme" and strategy.is_main:
        message = "with offload to NVMe, load() will refuse this checkpoint; keep the weights with export()"
        warnings.warn(message, distcore.DistcoreWarning, stacklevel=2)
    engine.save_checkpoint(str(folder), tag=_TAG)
    if strategy.data_rank == 0:
        optimizer = engine.basic_optimizer
        details = {
            "version": VERSION,
            "groups": [{key: group[key] for key in group.keys() - {"params"}} for group in optimizer.param_groups],
            "state": {key for state in optimizer.state.values() for key in state} - {"step"},
        }
        torch.save(summary | details, folder / f"summary-{summary['stage']}.pt")


def load(
    strategy: distcore.Strategy,
    engine: Any,
    folder: Path,
    manifest: Mapping[str, Any],
    now: Summary,
    together: Together,
) -> None:
    is_resharded = manifest["world_size"] != strategy.plan.world_size and strategy.plan.parallel.zero_stage > 0
    with together(f"load {folder.parent.parent}"):
        _require_layout(strategy.plan, manifest)
        saved = _read(folder / f"summary-{now['stage']}.pt")
        _require_match(saved, now, is_resharded)
    with _plain_path(folder.parent) as parent:
        if is_resharded:
            _load_resharded(strategy, engine, parent / folder.name, manifest["world_size"], together)
        elif engine.load_checkpoint(str(parent / folder.name), tag=_TAG)[0] is None:
            _refuse(f"DeepSpeed's files are missing from {folder}", "restore them")
    internals.keep_clipping(engine)
    # At stage 3, the universal format gives every group the first one's settings.
    for group, values in zip(engine.basic_optimizer.param_groups, saved["groups"], strict=True):
        group.update(values)


def _require_layout(plan: distcore.Plan, manifest: Mapping[str, Any]) -> None:
    before = manifest["parallel"]
    for key, old, new in (
        ("precision", manifest["precision"], plan.precision),
        ("parallel.pipeline_stage", before.get("pipeline_stage", 1), plan.parallel.pipeline_stage),
        ("parallel.zero_stage", before.get("zero_stage", 0), plan.parallel.zero_stage),
    ):
        shards_alike = key == "parallel.zero_stage" and {old, new} == {1, 2}
        if old != new and not shards_alike:
            _refuse(f"it was saved with {key} {old}, and this job has {new}", f"set {key} to {old}")
    if "nvme" in (before.get("offload"), plan.parallel.offload):
        _refuse("DeepSpeed does not restore what is offloaded to NVMe", "offload to cpu in a job that must resume")


def _require_match(saved: Summary, now: Summary, is_resharded: bool) -> None:
    if saved["version"] != VERSION:
        _refuse(f"its format has version {saved['version']}", "upgrade distcore-deepspeed")
    for name in {**now["shapes"], **saved["shapes"]}:
        if (old := saved["shapes"].get(name, "absent")) != (new := now["shapes"].get(name, "absent")):
            _refuse(f"the parameter {name} is {old} there, and {new} in this model", "build the same model")
    if saved["members"] != now["members"]:
        _refuse("its optimizer has other parameters, or other groups of them", "build the same optimizer")
    if is_resharded and saved["state"] != _ADAM_STATE:
        kept = ", ".join(sorted(saved["state"])) or "nothing yet"
        problem = f"DeepSpeed moves only Adam's two moments to another world size, and this optimizer keeps {kept}"
        _refuse(problem, "resume on as many ranks as saved it")


def _load_resharded(strategy: distcore.Strategy, engine: Any, folder: Path, ranks: int, together: Together) -> None:
    scratch = None
    try:
        with together("convert the checkpoint for this world"):
            if strategy.is_main:  # in the checkpoint's folder, since every node sees that
                scratch = Path(tempfile.mkdtemp(prefix="universal-", dir=folder.parent))
                _convert(folder / _TAG, scratch / _TAG)
        universal = folder.parent / strategy.broadcast(scratch.name if scratch else "")
        _load_untrained(engine, folder / _TAG, ranks)
        with internals.reading_universal(engine):
            engine.load_checkpoint(str(universal), tag=_TAG)
        # At stage 3 every group is left with the same counter, which each of them would then advance.
        for state in engine.basic_optimizer.state.values():
            if torch.is_tensor(state.get("step")):
                state["step"] = state["step"].clone()
        strategy.barrier()
    finally:
        if scratch is not None:
            shutil.rmtree(scratch, ignore_errors=True)


def _convert(source: Path, target: Path) -> None:
    arguments = argparse.Namespace(
        input_folder=str(source),
        output_folder=str(target),
        num_extract_workers=1,  # more would fork a process that has threads and devices
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        ds_to_universal.main(arguments)


def _load_untrained(engine: Any, source: Path, ranks: int) -> None:
    """The universal format holds what the optimizer holds. Frozen weights come from the original files."""
    module = engine.module
    if isinstance(module, PipelineModule):
        module.load_state_dir(str(source), engine.checkpoint_engine)
    elif engine.zero_optimization_stage() < 3:
        module.load_state_dict(_read(source / "mp_rank_00_model_states.pt")["module"])
    else:
        files = [_read(source / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt") for rank in range(ranks)]
        for name in files[0]["frozen_param_fragments"] or ():
            parameter = module.get_parameter(name)
            flat = torch.cat([file["frozen_param_fragments"][name].flatten() for file in files])
            with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
                parameter.data.copy_(flat[: parameter.numel()].view_as(parameter))


def _read(file: Path) -> Any:
    return torch.load(file, map_location="cpu", weights_only=False, mmap=True)


@contextlib.contextmanager
def _plain_path(folder: Path) -> Iterator[Path]:
    """DeepSpeed puts paths into glob patterns and regular expressions unescaped, so give it a link with a tame name."""
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "checkpoint")
        link.symlink_to(folder.resolve())
        yield link


def _refuse(problem: str, fix: str) -> NoReturn:
    raise distcore.DistcoreError(f"{problem}; {fix}, or carry the weights over with export()")
