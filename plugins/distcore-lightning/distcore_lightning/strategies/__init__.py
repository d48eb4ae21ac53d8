"""Lightning's strategy classes, extended to apply a distcore config."""
