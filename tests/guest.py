"""A user's program, for test_cli.py: it checks that biggae leaves its process as it was."""

import csv
import logging
import os
import random
import signal
import sys
import warnings
from importlib import import_module
from logging.handlers import BufferingHandler
from unittest.mock import patch

import numpy as np
import torch

# What other libraries change as they are imported is not biggae's to restore.
with patch.dict(os.environ, DGLBACKEND="pytorch"):
    for library in ("dgl", "numba", "pyarrow", "sklearn.metrics"):
        import_module(library)


def state():
    return {
        "environment": dict(os.environ),
        "threads": torch.get_num_threads(),
        "torch": [torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()],
        "generators": [random.getstate(), str(np.random.get_state()[1:3])],
        "torch's generator": torch.get_rng_state().tolist(),
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "logging": [[log.level, *log.handlers] for log in map(logging.getLogger, ("", "biggae"))],
        "warnings": [*warnings.filters],
        "python": [[*sys.path], sys.excepthook, sys.getrecursionlimit(), csv.field_size_limit()],
        "allocator": [name for name in c_functions if name == "mallopt"],
    }


c_functions = []
sys.addaudithook(lambda event, given: event == "ctypes.dlsym" and c_functions.append(given[1]))
np.savetxt("edges.csv", np.random.default_rng(0).integers(80, size=(600, 2)), "%d", ",")
before = state()

biggae = import_module("biggae")
biggae.fit("edges.csv", "z", model="vgae", dim=8, steps=6)
biggae.recommend("z.run", "links")
biggae.load("z.run").similar([3])
biggae.GraphAutoEncoder(preset="paper", steps=2).fit("edges.csv").transform()
for name, value in state().items():
    assert value == before[name], name

logging.basicConfig(level=logging.INFO, handlers=[heard := BufferingHandler(100)])
biggae.embed("z.run", "z")
assert [record.name for record in heard.buffer] == ["biggae"]
