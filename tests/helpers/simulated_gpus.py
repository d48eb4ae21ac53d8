"""MindSpore's dry run, which compiles for GPUs that are not there."""

import subprocess
from pathlib import Path


def eight_gpus(python, folder):
    """Build stand-ins for CUDA in ``folder``, and give the variables of a dry run, all but ``RANK_ID``."""
    subprocess.run([python, Path(__file__).with_name("mock_cuda.py"), folder], check=True, timeout=300)
    return {
        "MS_SIMULATION_LEVEL": "0",
        "RANK_SIZE": "8",
        "CUDA_HOME": str(folder),
        "LD_LIBRARY_PATH": str(folder / "lib64"),
        "OMPI_COMMAND": "x",  # on a GPU, even a dry run wants to see mpirun
        "PMIX_RANK": "0",
    }
