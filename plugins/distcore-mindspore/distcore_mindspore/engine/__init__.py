"""Training: the Engine, and the cell that ``prepare()`` builds."""
