"""Variables that were captured from real launchers."""


def read_captured(path):
    """For each ``[context]`` in the file, the variables of each process: the shared ones, and its own ``-`` line."""
    contexts = {}
    for block in path.read_text().split("\n[")[1:]:
        name, _, text = block.partition("]")
        shared, *own = text.split("\n-")
        contexts[name] = [dict(word.split("=", 1) for word in f"{shared} {line}".split()) for line in own]
    return contexts
