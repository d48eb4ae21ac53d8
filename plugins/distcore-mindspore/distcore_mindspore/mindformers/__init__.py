"""MindFormers' YAML files as distcore configs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import distcore

_OWN_KEYS = {"parallel_config", "use_parallel", "runner_config", "micro_batch_interleave_num"}


class MindFormers(distcore.Format):
    """Both of its schemas: ``parallel_config`` with ``parallel``, and the PyNative trainer's ``parallelism``."""

    name = "mindformers"

    def recognises(self, data: Mapping[str, Any]) -> bool:
        return bool(
            _OWN_KEYS & data.keys()
            or ("run_mode" in data and {"model", "trainer", "context", "base_config"} & data.keys())
            or (isinstance(data.get("parallel"), Mapping) and "parallel_mode" in data["parallel"] and "model" in data)
            or _is_pynative(data)
        )

    def read(self, data: Mapping[str, Any]) -> distcore.Translation:
        from distcore_mindspore.mindformers import graph, pynative
        from distcore_mindspore.mindformers.file import File

        file = File(data)
        if file.raw("base_config"):
            message = "the files that this one inherits from are not read, so their settings are taken as defaults"
            file.warn("unread-base-config", "base_config", message, "copy their parallel settings into this file")
        (pynative if _is_pynative(data) else graph).translate(file)
        return file.translation()


def _is_pynative(data: Mapping[str, Any]) -> bool:
    return "parallel_config" not in data and "parallelism" in data and bool({"training", "model"} & data.keys())
