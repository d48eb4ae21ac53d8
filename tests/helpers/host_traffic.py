"""Count, on a CPU, what would make the host wait for a GPU during an Engine's step."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

READS = {"item", "tolist", "numpy", "__float__", "__int__", "__bool__", "__index__"}


class HostTraffic(TorchFunctionMode):
    """Records the order of a step's backward passes, optimizer step, and traffic between the host and the device.

    A tensor counts as on the host if it was made from Python's numbers with ``device="cpu"``; any other stands for one
    on the device. A ``copy`` to the host does not block. Reading that copy is a ``wait`` for the work queued before
    it, and reading anything else is a ``stall``, which on a GPU lasts until its whole queue has run.
    """

    def __init__(self, engine):
        super().__init__()
        self.events = []
        self._kinds = WeakIdKeyDictionary()
        self._optimizer = engine.optimizer

    def __enter__(self):
        self._hook = self._optimizer.register_step_post_hook(lambda *_: self.events.append("update"))
        return super().__enter__()

    def __exit__(self, *error):
        self._hook.remove()
        return super().__exit__(*error)

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        name = getattr(function, "__name__", "")
        result = function(*arguments, **keywords)
        if function is torch.tensor and keywords.get("device") == "cpu":
            self._kinds[result] = "host"
        elif name == "cpu" or (name == "to" and any(isinstance(value, str) and value == "cpu" for value in arguments)):
            self.events.append("copy" if keywords.get("non_blocking") else "stall")
            result = result.clone()
            self._kinds[result] = "copy"
        elif name in READS and self._kinds.get(arguments[0]) != "host":
            self.events.append("wait" if arguments[0] in self._kinds else "stall")
        elif name == "backward":
            self.events.append("backward")
        return result
