"""A script that knows nothing of signals. As a scheduler would, it sends TERM to the launcher and to every process."""

import multiprocessing
import os
import signal
import time

import scripts
import toy

module = scripts.Module(scripts.Habit(), num_workers=2)


def preempt():
    if module.global_step == 2 and module.global_rank == 0:
        for process in (os.getppid(), os.getpid(), *(worker.pid for worker in multiprocessing.active_children())):
            os.kill(process, signal.SIGTERM)
        time.sleep(0.5)


module.on_before_optimizer_step = lambda optimizer: preempt()
trainer = scripts.trainer_for("ddp", default_root_dir=toy.OUT)
try:
    trainer.fit(module)
finally:
    toy.report({"steps": trainer.global_step, "path": str(toy.OUT / "last.ckpt")})
