"""The process group, the store and the mesh."""
