"""A job of one rank, which needs no framework. Its first attempt waits for the test's signal."""

import os
import sys
import time
from pathlib import Path

import distcore

strategy = distcore.get_strategy("torch")
print(f"attempt {strategy.environment.restart_count}")
if strategy.environment.restart_count == 0:
    strategy.should_stop()
    Path(f"ready{os.environ.get('SLURM_ARRAY_TASK_ID', '')}").touch()
    while not Path("finish").exists():
        if sys.argv[1] == "stops" and strategy.should_stop():
            time.sleep(0.3)
            print("saved")
            break
        time.sleep(0.05)
