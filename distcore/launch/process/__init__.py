"""Starting, watching and ending this node's processes."""
