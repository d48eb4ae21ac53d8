"""Run a script's first steps on fake tensors, and count what they would allocate on a CUDA device."""
