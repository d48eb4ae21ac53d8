"""linger.py: join a job, and report. Rank 0 then returns; the others stay until their stdin closes."""

import json
import sys

import psutil

import distcore

with distcore.get_strategy("mindspore", {}) as strategy:
    ranks = strategy.all_gather(strategy.environment.global_rank)
children = [child.pid for child in psutil.Process().children()]
print(
    "REPORT", json.dumps({"environment": strategy.environment.name, "ranks": ranks, "children": children}), flush=True
)
if not strategy.is_main:
    sys.stdin.read()
