"""Print what distcore reads here, beside the truth, as one line of JSON."""

import json
import os
import socket
import sys

import distcore

reading = distcore.get_environment()
interfaces = [os.environ.get(f"{library}_SOCKET_IFNAME") for library in ("GLOO", "NCCL")]
truth = {
    "interfaces": interfaces,
    "host": socket.gethostname(),
    "arguments": sys.argv[1:],
    "note": os.environ.get("NOTE"),
    "name": reading.name,
}
os.write(1, f"REPORT {json.dumps(vars(reading) | truth)}\n".encode())
