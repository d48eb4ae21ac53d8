"""A checkpoint's folder: what is in it, and how the ranks write and read it together."""
