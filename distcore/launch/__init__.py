"""Run one node's share of a job: meet the other nodes, start the processes, watch them, and give an exit code."""
