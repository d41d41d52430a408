"""Graph auto-encoders for graphs with millions of nodes. Each command is a function here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from biggae.api import (
    dataset,
    embed,
    evaluate,
    export,
    fit,
    load,
    match,
    outliers,
    prepare,
    recommend,
    report,
    score,
    similar,
    train,
)
from biggae.errors import BiggaeError, UserError
from biggae.process import tune_process

if TYPE_CHECKING:  # they import torch, so `__getattr__` fetches them on demand
    from biggae import models
    from biggae.estimator import GraphAutoEncoder
    from biggae.serving.model import TrainedModel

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
    "models",
    "outliers",
    "prepare",
    "recommend",
    "report",
    "score",
    "similar",
    "train",
    "tune_process",
]
_ON_DEMAND = {"GraphAutoEncoder": "biggae.estimator", "TrainedModel": "biggae.serving.model"}


def __getattr__(name: str) -> Any:
    if name in _ON_DEMAND:
        return getattr(import_module(_ON_DEMAND[name]), name)
    if name == "models":
        return import_module("biggae.models")
    raise AttributeError(f"module 'biggae' has no attribute {name!r}")
