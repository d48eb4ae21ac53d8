"""Which rank this process is, and starting the other ranks when no launcher has."""
