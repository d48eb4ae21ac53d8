"""What every training loop shares. It is loaded when a script first asks for an Engine."""
