"""The flags as keyword arguments, for editors and type checkers. `config.py` has their meanings.

None always means "not given". A test holds these to the settings.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from inspect import Parameter
from typing import Any, Literal, TypedDict, TypeVar, get_args

from biggae.files import PathLike

F = TypeVar("F", bound=Callable[..., Any])
Columns = str | Sequence[str] | None
SideName = Literal["src", "dst"] | None


def shows_keywords(*stages: type) -> Callable[[F], F]:
    """Put its `**settings: Unpack[…]` where `help` looks, with their meanings in these stages."""
    meanings = {f.name: f.metadata["help"] for stage in stages[::-1] for f in fields(stage)}

    def show(function: F) -> F:
        signature = inspect.signature(function)
        *named, rest = signature.parameters.values()
        types = get_args(rest.annotation)[0].__annotations__
        listed = (
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=types[name])
            for name in types
            if name not in signature.parameters  # `edges` of fit is also its first argument
        )
        vars(function)["__signature__"] = signature.replace(parameters=[*named, *listed, rest])
        function.__doc__ = f"{function.__doc__}\n"
        function.__doc__ += "".join(f"\n- `{name}`: {meanings[name]}" for name in types)
        return function

    return show


class Table(TypedDict, total=False):
    format: str | None
    src: str | int | None
    dst: str | int | None
    sep: str | None
    header: bool | None
    encoding: str | None


class Prepare(Table, total=False):
    weight: str | None
    min_weight: float | None
    nodes: Any
    features: Columns
    tags: Columns
    text: Columns
    label: str | None
    names: str | None
    missing: Literal["error", "zero"] | None
    bipartite: bool | None
    one_side: bool | None
    directed: bool | None
    relation: str | None
    src_type: str | int | None
    dst_type: str | int | None
    target: Columns
    non_edges: Any
    within: str | None
    src_nodes: Any
    dst_nodes: Any
    val: float | None
    test: float | None
    split_seed: int | None
    split_by: Literal["graph", "source"] | None
    time: str | None
    repeats: bool | None
    append_to: PathLike | None
    val_edges: Any
    test_edges: Any
    val_negatives: Any
    test_negatives: Any


class Device(TypedDict, total=False):
    encoder: type | str | None
    device: str | None


class Train(Device, total=False):
    preset: str | None
    model: str | None
    decoder: str | None
    encoder_args: Mapping[str, Any] | None
    no_features: bool | None
    no_table: bool | None
    dim: int | None
    hidden: int | None
    fanout: int | str | Sequence[int] | None
    batch_size: int | None
    negatives: int | None
    temperature: float | None
    lr: float | None
    steps: int | None
    time_limit: str | float | None
    patience: int | None
    seed: int | None
    sampler: Literal["auto", "dgl", "torch"] | None
    bf16: bool | None
    half_table: bool | None
    checkpoint_every: int | None
    init_from: PathLike | None


class Fit(Prepare, Train, total=False):
    edges: Literal["all", "train"] | None
    side: SideName
    type: str | None
    sigma: bool | None
    k: int | str | Sequence[int] | None


class Model(Device, total=False):
    edges: Literal["all", "train"] | None
    graph: PathLike | None


class Embed(Model, total=False):
    side: SideName
    type: str | None
    relation: str | int | None
    sigma: bool | None


class Evaluate(Device, total=False):
    k: int | str | Sequence[int] | None
    embeddings: Any


class Pair(Table, total=False):
    relation: str | int | None
    prior: float | None


class Score(Pair, Model, total=False):
    pass


class Search(TypedDict, total=False):
    top: int | None
    id: Any
    side: SideName
    type: str | None
    relation: str | int | None
    candidates: Any
    where: str | Sequence[str] | Mapping[str, Any] | None
    unknown: Literal["error", "skip", "popular"] | None
    exact: bool | None
    encoding: str | None


class Request(Search, Table, total=False):
    overall: int | None
    exclude: Any
    history: Any
    time: str | None
    popularity: float | None
    explain: bool | None


class Similar(Search, Model, total=False):
    ids: Any


class Recommend(Request, Similar, total=False):
    pass


class Unusual(TypedDict, total=False):
    top: int | None
    side: SideName
    type: str | None
    where: str | Sequence[str] | Mapping[str, Any] | None


class Outliers(Unusual, Model, total=False):
    pass


class Synthetic(TypedDict, total=False):
    nodes: int | None
    edges: int | None
    features: int | None
    communities: int | None
    seed: int | None
