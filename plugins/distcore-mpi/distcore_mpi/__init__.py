"""Open MPI and MPICH detection, for distcore."""
