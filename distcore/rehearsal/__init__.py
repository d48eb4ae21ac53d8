"""``distcore rehearse``: run a script's first steps at full scale with no device, and see whether it fits."""
