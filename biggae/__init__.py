"""Graph auto-encoders for graphs with millions of nodes. Each command is a function here."""

from importlib import import_module
from typing import Any

from biggae.api import (
    dataset,
    embed,
    evaluate,
    export,
    fit,
    load,
    match,
    prepare,
    recommend,
    report,
    score,
    similar,
    train,
)
from biggae.errors import BiggaeError, UserError

__version__ = "0.1.0"
__all__ = [
    "BiggaeError",
    "GraphAutoEncoder",
    "TrainedModel",
    "UserError",
    "dataset",
    "embed",
    "evaluate",
    "export",
    "fit",
    "load",
    "match",
    "prepare",
    "recommend",
    "report",
    "score",
    "similar",
    "train",
]
_ON_DEMAND = {"GraphAutoEncoder": "biggae.estimator", "TrainedModel": "biggae.serving.model"}


def __getattr__(name: str) -> Any:
    if name in _ON_DEMAND:  # since they import torch
        return getattr(import_module(_ON_DEMAND[name]), name)
    raise AttributeError(f"module 'biggae' has no attribute {name!r}")
