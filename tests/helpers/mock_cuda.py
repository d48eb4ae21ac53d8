"""mock_cuda.py OUT: CUDA libraries that do nothing, so that MindSpore's GPU plugin loads for a dry run."""

import collections
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

NO_DEVICE = 100
UNVERSIONED = {r"cu[A-Z]": "libcuda.so.1", "cublas": "libcublas.so.11", "cufft": "libcufft.so.10"}


def output(*command):
    return subprocess.check_output(command, text=True)


def undefined(library):
    return [line.split()[-1].partition("@")[::2] for line in output("nm", "-D", "-u", library).splitlines()]


out = Path(sys.argv[1])
plugins = Path(importlib.util.find_spec("mindspore").origin).parent / "lib/plugin"
plugin = plugins / "libmindspore_gpu.so.11.6"
symbols = collections.defaultdict(set)
for name, version in (*undefined(plugin), *undefined(plugins / "gpu/libcuda_ops.so.11")):
    owners = [library for pattern, library in UNVERSIONED.items() if re.match(pattern, name)]
    symbols[version or next(iter(owners), None)].add(name)

for folder in ("lib64", "bin"):
    (out / folder).mkdir(parents=True, exist_ok=True)
for library in re.findall(r"\[(lib(?:cu(?!da_ops)|nvrtc)\S+)\]", output("readelf", "-d", plugin)):
    # The __cuda* calls register kernels as a library loads, and must succeed.
    source = "".join(f"int {n}(){{return {0 if n.startswith('__cuda') else NO_DEVICE};}}\n" for n in symbols[library])
    link = f"-Wl,-soname,{library},--default-symver"
    gcc = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", out / "lib64" / library, link]
    subprocess.run(gcc, input=source, text=True, check=True)
(out / "bin/nvcc").write_text('#!/bin/sh\necho "Cuda compilation tools, release 11.6, V11.6.124"\n')
(out / "bin/nvcc").chmod(0o755)
