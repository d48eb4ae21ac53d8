"""distcore's ClusterEnvironment as Lightning's."""

from __future__ import annotations

from distcore_lightning.config import settings
from distcore_lightning.internals import Mixin
from distcore_lightning.ranks.membership import Membership


class EnvironmentAdapter(Mixin):
    """Reports distcore's ranks. It reads no environment variable, and ignores Lightning's attempts to renumber."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership

    @staticmethod
    def detect() -> bool:
        return True

    @property
    def creates_processes_externally(self) -> bool:
        return self._membership.is_rank

    @property
    def main_address(self) -> str:
        return self._membership.position.main_address or "127.0.0.1"

    @property
    def main_port(self) -> int:
        return self._membership.position.main_port or 0

    def world_size(self) -> int:
        return self._membership.position.world_size

    def global_rank(self) -> int:
        return self._membership.position.global_rank or 0

    def local_rank(self) -> int:
        local_rank = self._membership.position.local_rank
        return self.global_rank() % self._procs_per_node() if local_rank is None else local_rank

    def node_rank(self) -> int:
        node_rank = self._membership.position.node_rank
        return self.global_rank() // self._procs_per_node() if node_rank is None else node_rank

    def set_world_size(self, size: int) -> None:
        """Ignored: Lightning multiplies devices by nodes, which is wrong where nodes differ in size."""

    def set_global_rank(self, rank: int) -> None:
        """Ignored: Lightning numbers ranks node by node, which is wrong where a scheduler assigns them round-robin."""

    def _procs_per_node(self) -> int:
        return settings.devices_and_nodes(self._membership.plan, self._membership.position)[0]
