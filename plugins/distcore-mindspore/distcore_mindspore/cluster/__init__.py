"""MindSpore's cluster: its variables, its scheduler process, joining it, and collectives."""
