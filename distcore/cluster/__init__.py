"""Where this process runs: its environment, its addresses and its devices."""
