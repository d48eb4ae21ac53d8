"""linger.py [stuck]: join a job, and report. Rank 0 then returns; the others stay until their stdin closes.

With "stuck" they all stay in the job: rank 0 doing nothing, and the others in a barrier.
"""

import json
import sys

import psutil

import distcore

with distcore.get_strategy("mindspore", {}) as strategy:
    ranks = strategy.all_gather(strategy.environment.global_rank)
    strategy.should_stop()  # from here on, TERM does not end a rank
    children = [child.pid for child in psutil.Process().children()]
    report = {"environment": strategy.environment.name, "ranks": ranks, "children": children}
    print("REPORT", json.dumps(report), flush=True)
    if "stuck" in sys.argv:
        (sys.stdin.read if strategy.is_main else strategy.barrier)()
if not strategy.is_main:
    sys.stdin.read()
