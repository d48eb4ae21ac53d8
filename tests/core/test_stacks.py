import subprocess
import sys

SAMPLED_WHILE_COLLECTING = """
import gc, threading, time
from distcore.supervision.stacks import frames_of

def recurse(depth):
    recurse(depth - 1) if depth else time.sleep(0.0001)

def sample(thread):
    for _ in range(300):
        frames_of(thread)
        time.sleep(0.0001)

def let_others_run(phase, info):  # as a finalizer may
    if threading.current_thread() is sampler:
        time.sleep(0.0002)

sampler = threading.Thread(target=sample, args=[threading.get_ident()])
gc.callbacks.append(let_others_run)
gc.set_threshold(50)
sampler.start()
while sampler.is_alive():
    recurse(500)
    time.sleep(0.0001)
print("collects", gc.isenabled())
gc.disable()
frames_of(threading.get_ident())
print("collects", gc.isenabled())
"""


def test_a_garbage_collection_during_a_sample_does_not_crash_the_rank():
    done = subprocess.run([sys.executable, "-c", SAMPLED_WHILE_COLLECTING], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["collects True", "collects False"]
