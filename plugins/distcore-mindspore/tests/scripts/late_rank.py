"""Rank 1 never comes to the second barrier."""

import time

import distcore

with distcore.get_strategy() as strategy:
    strategy.barrier()
    print("both arrived", flush=True)
    if not strategy.is_main:
        time.sleep(120)
    strategy.barrier()
    print("passed the barrier")
