"""Resume each checkpoint that Lightning's Engine wrote at commit ce69eab. argv names the folder for results."""

import json
import sys
from pathlib import Path

import distcore

sys.path.append(str(Path(__file__).parents[4] / "tests" / "helpers"))
from version_2_job import JOBS, resume

FIXTURES = Path(__file__).parents[1] / "released" / "engine"
OUT = Path(sys.argv[1])

with distcore.get_strategy("torch", {}) as strategy:
    results = {name: resume("lightning", name, FIXTURES, OUT) for name in JOBS["lightning"]}
    (OUT / f"result-{strategy.environment.global_rank}.json").write_text(json.dumps(results))
