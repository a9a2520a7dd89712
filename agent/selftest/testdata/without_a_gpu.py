"""Runs a script on a real PyTorch with no GPU. Tensors meant for the GPU have shapes and types but no data,
and torch.cuda checks the names and arguments of calls, and does nothing."""

import runpy
import sys
from unittest import mock

import torch


class OnMeta(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        moved = {name: "meta" if name == "device" else value for name, value in (kwargs or {}).items()}
        return function(*args, **moved)


for name, result in {"is_available": True, "synchronize": None, "memory_reserved": 0}.items():
    setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name), return_value=result))
del sys.argv[0]
sys.path.insert(0, "scripts")
with OnMeta():
    runpy.run_path(sys.argv[0])
