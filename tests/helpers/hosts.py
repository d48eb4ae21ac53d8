"""Simulated hosts: network namespaces, joined by a veth pair."""

import os
import subprocess
import time
from contextlib import ExitStack, contextmanager

# SageMaker's toolkit appends to /etc/environment, so each host gets a scratch file there.
ENTER = """
set -e
mount --bind "$1" /etc/hosts
[ ! -e /etc/environment ] || mount --bind "$2" /etc/environment
echo "$3" >/proc/sys/kernel/hostname
shift 3
exec "$@"
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, timeout=60)


@contextmanager
def namespace(label):
    name = f"distcore-{label}-{os.getpid()}"
    ip("netns", "add", name)
    try:
        ip("-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        ip("netns", "delete", name)


@contextmanager
def two_namespaces(link, addresses):
    """Yield their names. Each has one end of the veth pair ``link``, with its address."""
    with namespace("host0") as first, namespace("host1") as second:
        ip("-n", first, "link", "add", link, "type", "veth", "peer", "name", link, "netns", second)
        for space, address in zip((first, second), addresses, strict=True):
            ip("-n", space, "address", "add", f"{address}/24", "dev", link)
            ip("-n", space, "link", "set", link, "up")
        yield first, second


@contextmanager
def running(command, log, **options):
    with open(log, "wb") as file, subprocess.Popen(command, stdout=file, stderr=file, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def run_on_two_hosts(hosts, folder, cwd=None):
    """Run each ``(name, command, variables)`` with its own network, host name, mounts and processes.

    Return their output. The hosts are at 10.0.0.1 and 10.0.0.2, and their scratch files go in ``folder``.
    """
    names = "".join(f"10.0.0.{n} {name}\n" for n, (name, _, _) in enumerate(hosts, 1))
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    (folder / "environment").touch()
    processes = []
    logs = [folder / f"host{n}.log" for n in range(2)]
    with ExitStack() as stack:
        spaces = stack.enter_context(two_namespaces("eth0", ["10.0.0.1", "10.0.0.2"]))
        for space, log, (name, command, variables) in zip(spaces, logs, hosts, strict=True):
            isolate = ["ip", "netns", "exec", space, "unshare", "--uts", "--pid", "--kill-child", "--mount-proc"]
            enter = ["sh", "-c", ENTER, "sh", folder / "hosts", folder / "environment", name]
            environ = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
            processes.append(stack.enter_context(running([*isolate, *enter, *command], log, env=environ, cwd=cwd)))
        deadline = time.monotonic() + 400
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
    output = "\n".join(log.read_text() for log in logs)
    assert codes == [0, 0], output
    return output


def path_with(python):
    """The PATH of an image whose ``python`` is that one."""
    return f"{os.path.dirname(python)}{os.pathsep}{os.environ['PATH']}"
