"""PaddleRec's YAML files, and the flat dict that its loader makes of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import distcore
from distcore_paddle.parameter_server.tables import flatten

_SECTIONS = ("runner", "hyper_parameters", "table_parameters")
#: PaddleRec's keys, each with distcore's name for it.
_RENAMED = {
    "runner.sync_mode": "strategy",
    "runner.train_batch_size": "batch.micro_size",
    "hyper_parameters.adam_d2sum": "paddle.adam_d2sum",
    "stat_var_names": "paddle.stat_var_names",
    **{
        f"runner.{name}": f"paddle.{name}"
        for name in ("geo_step", "dump_fields_path", "dump_fields", "dump_param", "local_sparse", "remote_sparse")
    },
}
#: Sections that are passed on whole. The backend checks their keys.
_PASSED_SECTIONS = {"runner.fs_client": "paddle.fs_client", "table_parameters": "paddle.table_parameters"}
#: In the order in which PaddleRec's trainer looks at them.
_DEVICES = {"runner.use_xpu": "xpu", "runner.use_npu": "npu", "runner.use_gpu": "gpu"}
_LEFT_TO_THE_SCRIPT = {
    "runner.split_file_list": "give each trainer files[strategy.data_rank :: strategy.plan.world_size]",
    "runner.warmup_model_path": "pass the folder to strategy.minimize() as resume_from",
    "runner.with_coordinator": "start a federated job, and its coordinator, with Paddle's own launcher",
}
_DISTCORE_SECTIONS = ("strategy", "parallel", "batch", "precision", "gradient_clipping", "resources", "env", "paddle")


class PaddleRec(distcore.Format):
    """What PaddleRec's ``get_strategy`` and trainers read. A file with no ``sync_mode`` is a collective job."""

    name = "paddlerec"

    def recognises(self, data: Mapping[str, Any]) -> bool:
        return any(str(key).partition(".")[0] in _SECTIONS for key in data)

    def read(self, data: Mapping[str, Any]) -> distcore.Translation:
        flat = dict(flatten(data))
        values: dict[str, Any] = {"backend": "paddle", "strategy": "collective"}
        origins = {target: source for source, target in (_RENAMED | _PASSED_SECTIONS).items()}
        findings = [*_check_shapes(flat), *_warn_of_ignored_keys(flat)]
        for key, value in flat.items():
            if key in _RENAMED:
                values[_RENAMED[key]] = value
            for source, target in _PASSED_SECTIONS.items():
                if key == source or key.startswith(f"{source}."):
                    values[target + key.removeprefix(source)] = value
        for key, kind in reversed(_DEVICES.items()):
            try:
                is_used = key in flat and _as_switch(flat[key])
            except ValueError as error:
                findings.append(distcore.Finding.error("invalid-value", key, str(error), "write True or False"))
                continue
            if is_used or (key in flat and kind == "gpu"):
                values["resources.accelerator"] = kind if is_used else "cpu"
                origins["resources.accelerator"] = key
        if "runner.thread_num" in flat and values["strategy"] != "collective":
            try:
                values["env.CPU_NUM"] = _as_threads(flat["runner.thread_num"])
            except ValueError as error:
                hint = "give a number of threads"
                findings.append(distcore.Finding.error("invalid-value", "runner.thread_num", str(error), hint))
        return distcore.Translation(values=values, findings=findings, origins=origins)


def _as_switch(value: object) -> bool:
    """A boolean, which PaddleRec's files also write as 0 or 1."""
    return str(value) == "1" if str(value) in ("0", "1") else distcore.as_boolean(value)


def _as_threads(value: object) -> int:
    threads = distcore.as_integer(value)
    if threads < 1:
        raise ValueError(f"expected a positive integer, got {threads}")
    return threads


def _check_shapes(flat: Mapping[str, Any]) -> Iterator[distcore.Finding]:
    for section in ("runner", "hyper_parameters"):
        if section in flat:
            is_old = section == "runner" and isinstance(flat[section], list)
            hint = "a list of runners is PaddleRec 1's form; keep one, as a mapping" if is_old else "indent its keys"
            yield distcore.Finding.error("invalid-value", section, "expected a mapping of keys", hint)
    for source in (*_RENAMED, *_DEVICES):
        if any(key.startswith(f"{source}.") for key in flat):
            yield distcore.Finding.error(
                "invalid-value", source, "expected a value, got a mapping", f"correct {source}"
            )


def _warn_of_ignored_keys(flat: Mapping[str, Any]) -> Iterator[distcore.Finding]:
    """Keys about distribution that have no effect: PaddleRec ignores some, and its scripts act on the others."""
    import difflib

    absent = {key.rpartition(".")[2]: key for key in _RENAMED if key not in flat}
    for key, value in flat.items():
        section = key.partition(".")[0]
        name = key.rpartition(".")[2].lower()
        if key in _LEFT_TO_THE_SCRIPT:
            if str(value).lower() not in ("false", "no", "off", "0", ""):
                message = "distcore leaves this setting to the script"
                yield distcore.Finding.warning("untranslated-key", key, message, _LEFT_TO_THE_SCRIPT[key])
        elif section in _DISTCORE_SECTIONS:
            message = "distcore's own keys are not read in a PaddleRec file"
            yield distcore.Finding.warning("untranslated-key", key, message, "put it in a second file, or use --set")
        elif key not in _RENAMED and key.count(".") < 2:
            close = difflib.get_close_matches(name[:100], absent, n=1, cutoff=0.87)
            # Models have hyper-parameters of their own, such as a batch size, under any name.
            if close and (section != "hyper_parameters" or close[0] != "train_batch_size"):
                hint = f"did you mean {absent[close[0]]!r}?"
                yield distcore.Finding.warning("untranslated-key", key, "PaddleRec does not read this key", hint)
