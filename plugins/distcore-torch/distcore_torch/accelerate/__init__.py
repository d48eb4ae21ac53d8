"""The file that ``accelerate config`` writes, as a distcore config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import distcore


class AccelerateYaml(distcore.Format):
    """It resolves as ``accelerate launch`` does, and exports the variables that a script on Accelerate reads."""

    name = "accelerate"

    def recognises(self, data: Mapping[str, Any]) -> bool:
        has_counts = "num_processes" in data and bool({"num_machines", "mixed_precision"} & data.keys())
        return has_counts or "distributed_type" in data or "compute_environment" in data

    def read(self, data: Mapping[str, Any]) -> distcore.Translation:
        from distcore_torch.accelerate.translate import Translator

        return Translator(data).translate()
