"""What tells that a user's encoder has been edited since it was trained."""

import ast
import inspect
import textwrap
import zlib
from collections.abc import Iterator
from typing import Any, TypeGuard

import numpy as np
import torch

from biggae.models.encoders.custom import CustomEncoder, EncoderSpec, trial_pass
from biggae.models.seeding import seeded

Fingerprint = dict[str, Any]  # either of its two marks is None where it cannot be had
TOLERANCE = 1e-3  # far above what another processor's rounding makes


def fingerprint(spec: EncoderSpec) -> Fingerprint:
    first, again = ({"outputs": _outputs(spec)} for _ in range(2))
    repeats = computes_alike(first, again)  # unless it draws from a generator of its own
    return {"outputs": first["outputs"] if repeats else None, "source": _source_checksum(spec.cls)}


def computes_alike(before: Fingerprint, now: Fingerprint) -> bool:
    if before["outputs"] is None or now["outputs"] is None:
        return True
    first, second = np.array(before["outputs"]), np.array(now["outputs"])
    return bool((np.abs(first - second) <= TOLERANCE * first[0] + 1e-6).all())


def reads_alike(before: Fingerprint, now: Fingerprint) -> bool:
    return before["source"] == now["source"] or None in (before["source"], now["source"])


def _outputs(spec: EncoderSpec) -> list[list[float]]:
    """Some nodes' lengths and projections, under weights that no library's initialiser chose."""
    with seeded(0), torch.no_grad():
        encoder = CustomEncoder(spec)
        for name, weight in encoder.named_parameters():
            draws = np.random.default_rng(zlib.crc32(name.encode())).random(tuple(weight.shape))
            weight.copy_(torch.tensor(2 * draws - 0.9) / max(weight.shape, default=1) ** 0.5)
        z = trial_pass(encoder, spec)[[0, 3, 15, 63, -1]].nan_to_num().double()
    return [z.norm(dim=1).tolist(), (z @ torch.arange(spec.out_dim).cos().double()).tolist()]


def _source_checksum(cls: Any) -> int | None:
    """Of its code, and of the helpers and numbers that it names in its own package."""
    try:
        return zlib.crc32(repr(list(_words(cls, cls.__module__.split(".")[0], []))).encode())
    except (OSError, SyntaxError, ValueError):  # as where Python keeps no source
        return None


def _words(named: Any, package: str, seen: list[Any]) -> Iterator[Any]:
    """What a name stands for, without comments, docstrings and layout."""
    if isinstance(named, int | float):
        yield named
    if not (inspect.isclass(named) or inspect.isfunction(named)):
        return
    if (named.__module__ or "").split(".")[0] != package or named in seen:
        return
    seen.append(named)
    if inspect.isclass(named):
        members = (value for _, value in sorted(vars(named).items()) if inspect.isfunction(value))
        for member in (*named.__bases__, *members):
            yield from _words(member, package, seen)
        return
    function = inspect.unwrap(named)
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    remarks = [node for node in ast.walk(tree) if _is_remark(node)]
    skipped = {*remarks, *(node.value for node in remarks)}
    for node in (node for node in ast.walk(tree) if node not in skipped):
        yield type(node).__name__, [v for _, v in ast.iter_fields(node) if _is_plain(v)]
        if isinstance(node, ast.Name) and node.id not in function.__code__.co_varnames:
            yield from _words(scope.get(node.id), package, seen)


def _is_remark(node: ast.AST) -> TypeGuard[ast.Expr]:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | int | float)
