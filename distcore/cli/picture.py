"""A picture of a plan's ranks by node and axis. Its cost does not grow with the world."""

from __future__ import annotations

from collections.abc import Iterator

from distcore.plan.resolved import Plan


def _abbreviated_range(count: int, first: int, last: int) -> list[int | None]:
    """``range(count)``, with None in place of a long middle."""
    return list(range(count)) if count <= first + last + 1 else [*range(first), None, *range(count - last, count)]


def picture(plan: Plan) -> Iterator[str]:
    layout = plan.layout
    procs = plan.resources.procs_per_node or plan.world_size
    axes = [axis for axis in layout.axes if layout.size(axis) > 1]
    if not {"replicate", "shard"} <= set(axes):
        axes = ["data" if axis in ("replicate", "shard") else axis for axis in axes]
    if not axes:
        return
    nodes = plan.world_size // procs
    width = max(len(str(plan.world_size - 1)), 3)
    margin = len(f"node {nodes - 1}")
    for node in _abbreviated_range(nodes, 2, 1):
        if node is None:
            yield f"... {nodes - 3:,} more nodes"
            continue
        ranks = [local if local is None else node * procs + local for local in _abbreviated_range(procs, 8, 2)]
        positions = [None if rank is None else layout.coordinates(rank) | {"rank": rank} for rank in ranks]
        for row in ("rank", *axes):
            cells = " ".join(("..." if position is None else str(position[row])).rjust(width) for position in positions)
            yield f"{f'node {node}' if row == 'rank' else '':{margin}}  {row:9} {cells}"
