"""Lists the calls of torch.ops.rafter."""

from torch.utils._python_dispatch import TorchDispatchMode


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "rafter":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))
