"""One of two hosts, whose rank joins a job under each name in argv, and prints where the store then listens."""

import contextlib
import json
import os
import shutil
import socket
import sys
import threading

import psutil

import distcore

RANK = int(os.environ["RANK"])


def listeners():
    return {port.laddr for port in psutil.Process().net_connections() if port.status == "LISTEN"}


def forward(port):
    """Stand in for a Service: what comes to this host's port goes on to rank 0's."""

    def pump(source, target):
        with contextlib.suppress(OSError):
            shutil.copyfileobj(source.makefile("rb", 0), target.makefile("wb", 0))

    with socket.create_server(("10.77.9.2", port)) as server:
        while True:
            caller = server.accept()[0]
            target = socket.socket()
            while target.connect_ex(("10.77.9.1", port)):
                threading.Event().wait(0.05)
            for ends in ((caller, target), (target, caller)):
                threading.Thread(target=pump, args=ends, daemon=True).start()


found = {}
for port, name in enumerate(sys.argv[1:], 20000):
    if name == "service" and RANK == 1:
        threading.Thread(target=forward, args=(port,), daemon=True).start()
    os.environ.update(MASTER_ADDR=name, MASTER_PORT=str(port))
    before = listeners()
    for _ in range(2):
        with distcore.get_strategy("torch") as strategy:
            assert strategy.all_gather(RANK) == [0, 1]
            found[name] = sorted({address.ip for address in listeners() - before})
print(json.dumps(found))
