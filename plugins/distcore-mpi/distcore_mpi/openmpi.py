"""Where the nodes are, from the variables of Open MPI 4's runtime (ORTE), which are not a public interface.

ORTE runs a daemon on each host, numbered from 0 for mpirun itself, and places ranks in that order. Every reader here
returns None for what it does not find, as under another version. OMPI_COMM_WORLD_NODE_RANK is no help: it counts the
processes within a node.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

import distcore

_DAEMON = "OMPI_MCA_orte_local_daemon_uri"
_MPIRUN = "OMPI_MCA_orte_hnp_uri"
_HOSTS = "OMPI_MCA_orte_node_regex"
_NODE_COUNT = "OMPI_MCA_orte_num_nodes"


def read_node(
    environ: Mapping[str, str], variables: distcore.Variables, world_size: int
) -> tuple[int | None, int | None]:
    """This node's index, and the number of nodes."""
    num_nodes = variables.integer("num_nodes", _NODE_COUNT, minimum=1)
    if _mpirun_has_ranks(environ):
        node_rank = _daemon_number(environ)
    elif _only_mpirun_has_no_ranks(environ, world_size):
        node_rank = (_daemon_number(environ) or 1) - 1
    else:
        return None, num_nodes
    variables.sources["node_rank"] = _DAEMON
    return node_rank, num_nodes


def address_of_mpirun(environ: Mapping[str, str], variables: distcore.Variables) -> str | None:
    """The first address of mpirun's host that is not loopback, if rank 0 is on that host."""
    uri = environ.get(_MPIRUN, "") if _mpirun_has_ranks(environ) else ""
    for endpoint in uri.split(";")[1:]:  # 4712.0;tcp://10.0.0.1,172.17.0.1:41283;tcp6://[fd00::1]:41284
        for written in endpoint.partition("://")[2].rpartition(":")[0].split(","):
            address = written.strip("[]")
            if address and not address.startswith(("127.", "::1", "fe80:")):
                variables.sources["main_address"] = _MPIRUN
                return address
    return None


def first_remote_host(environ: Mapping[str, str], variables: distcore.Variables) -> str | None:
    """The host of rank 0, if mpirun's own host has no ranks, as on a login node or in a launcher's pod.

    The host without ranks may instead be the hostfile's last. Only the first rank of daemon 1 can detect that. It
    returns None, so that the job ends at once and asks for MASTER_ADDR.
    """
    daemon = _daemon_number(environ)
    if not daemon or _idle_daemons(environ) != 1:
        return None
    if daemon == 1 and environ.get("OMPI_COMM_WORLD_LOCAL_RANK") == "0" != environ.get("OMPI_COMM_WORLD_RANK"):
        return None
    hosts: list[str] = []
    # ctl,node[2:1-2,7]@0(4) is ctl, node01, node02 and node07.
    for entry in re.findall(r"(?:[^,\[]|\[[^\[\]]*\])+", environ.get(_HOSTS, "").partition("@")[0])[:2]:
        match = re.fullmatch(r"([^\[]*)\[([0-9]):([0-9]{1,9})(?:(-)|,([0-9]{1,9}))?[-,0-9]{0,4096}\](.*)", entry)
        if match:
            prefix, width, first, is_range, second, suffix = match.groups()
            numbers = [first, str(int(first) + 1) if is_range else second]
            hosts += [f"{prefix}{number.zfill(int(width))}{suffix}" for number in numbers if number]
        else:
            hosts.append(entry)
    if len(hosts) < 2:
        return None
    variables.sources["main_address"] = _HOSTS
    return hosts[1]


def _mpirun_has_ranks(environ: Mapping[str, str]) -> bool:
    daemon = _daemon_number(environ)
    return daemon == 0 or (daemon is not None and _idle_daemons(environ) == 0)


def _only_mpirun_has_no_ranks(environ: Mapping[str, str], world_size: int) -> bool:
    """When every slot is taken, a host without ranks must have no slots, so it is the one that runs mpirun."""
    is_full = environ.get("OMPI_UNIVERSE_SIZE", "") == str(world_size)
    return bool(_daemon_number(environ)) and _idle_daemons(environ) == 1 and is_full


def _daemon_number(environ: Mapping[str, str]) -> int | None:
    uri = environ.get(_DAEMON)
    if not uri:
        return None
    match = re.match(r'"?[0-9]+\.([0-9]{1,9})(;|$)', uri)
    if not match:
        raise distcore.DetectionError(f"{_DAEMON} must start with JOB.DAEMON, not {uri[:60]!r}; leave it to mpirun")
    return int(match[1])


def _idle_daemons(environ: Mapping[str, str]) -> int | None:
    counts = [environ.get(name, "") for name in ("OMPI_MCA_ess_base_num_procs", _NODE_COUNT)]
    return int(counts[0]) - int(counts[1]) if all(re.fullmatch("[0-9]{1,9}", count) for count in counts) else None
