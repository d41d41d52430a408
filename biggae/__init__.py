"""Graph auto-encoders for graphs with millions of nodes. Each command is a function here."""

from typing import Any

from biggae.api import (
    dataset,
    embed,
    evaluate,
    fit,
    match,
    prepare,
    recommend,
    report,
    score,
    train,
)
from biggae.errors import BiggaeError, UserError

__version__ = "0.1.0"
__all__ = [
    "BiggaeError",
    "GraphAutoEncoder",
    "UserError",
    "dataset",
    "embed",
    "evaluate",
    "fit",
    "match",
    "prepare",
    "recommend",
    "report",
    "score",
    "train",
]


def __getattr__(name: str) -> Any:
    if name == "GraphAutoEncoder":  # on demand, since it imports scikit-learn
        from biggae.estimator import GraphAutoEncoder

        return GraphAutoEncoder
    raise AttributeError(f"module 'biggae' has no attribute {name!r}")
