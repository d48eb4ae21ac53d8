"""Where rank 0's store listens, when ranks start without ``distcore run`` on hosts that are network namespaces."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
from hosts import ip, two_namespaces

pytestmark = pytest.mark.framework

JOBS_ADDRESS = "10.77.9.1"
PUBLIC_ADDRESS = "10.88.0.1"
#: Each host's /etc/hosts.
NAMES = [
    f"{JOBS_ADDRESS} plain several\n{PUBLIC_ADDRESS} several\n127.0.1.1 debian\n10.77.9.2 service\n",
    f"{JOBS_ADDRESS} plain several debian\n10.77.9.2 service\n",
]
ENTER = 'mount --bind "$0" /etc/hosts; exec "$@"'


def test_the_store_listens_only_on_the_address_that_a_name_means_to_the_job(scripts, tmp_path, require_programs):
    require_programs("ip", "unshare", root=True)
    command = [sys.executable, scripts / "store_addresses.py", "plain", "several", "debian", "service"]
    with ExitStack() as stack:
        spaces = stack.enter_context(two_namespaces("cable", [JOBS_ADDRESS, "10.77.9.2"]))
        # Rank 0's default route is on a network that the other host cannot reach.
        ip("-n", spaces[0], "link", "add", "public", "type", "veth", "peer", "name", "outside")
        ip("-n", spaces[0], "address", "add", f"{PUBLIC_ADDRESS}/24", "dev", "public")
        ip("-n", spaces[0], "link", "set", "public", "up")
        ip("-n", spaces[0], "route", "add", "default", "dev", "public")
        ranks = []
        for rank, space in enumerate(spaces):
            hosts = tmp_path / f"hosts{rank}"
            hosts.write_text(f"127.0.0.1 localhost\n{NAMES[rank]}")
            enter = ["ip", "netns", "exec", space, "unshare", "--mount", "sh", "-c", ENTER, hosts]
            variables = {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "cable"}
            ranks.append(subprocess.Popen([*enter, *command], env=os.environ | variables, stdout=subprocess.PIPE))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        outputs = [rank.communicate(timeout=200)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0]
    listeners = json.loads(outputs[0].splitlines()[-1])
    del listeners["service"]  # only joining is checked: which interface gets forwarded traffic cannot be known
    assert listeners == {"plain": [JOBS_ADDRESS], "several": [JOBS_ADDRESS], "debian": [JOBS_ADDRESS]}
