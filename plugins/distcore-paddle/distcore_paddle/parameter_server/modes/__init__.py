"""How each parameter-server mode takes steps, behind ``Trainer``."""
