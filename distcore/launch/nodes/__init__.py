"""Meeting the launchers of the other nodes, and staying in touch with them."""
