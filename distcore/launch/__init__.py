"""Run one node's share of a job: meet the other nodes, start the processes, watch them, and return an exit code."""
