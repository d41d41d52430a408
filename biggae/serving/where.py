"""`--where`: nodes chosen by their values in the node table."""

from collections import defaultdict
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.console import listed
from biggae.errors import UserError
from biggae.graph.terms import is_list
from biggae.io.id_lists import as_texts
from biggae.io.source import is_text

_UNREADABLE = pa.ArrowInvalid, pa.ArrowNotImplementedError


def rows_where(tables: Mapping[str, pa.Table], conditions: Any) -> list[np.ndarray]:
    """Which rows of each node type's table have, in each column named, one of its given values.

    Some table must hold each value.
    """
    chosen = [np.ones(len(table), bool) for table in tables.values()]
    for name, values in _by_column(conditions).items():
        by_value = [_in_each(tables, name, value) for value in values]
        for rows, *found in zip(chosen, *by_value, strict=True):
            rows &= np.any(found, axis=0)
    return chosen


def _in_each(tables: Mapping[str, pa.Table], name: str, value: str) -> list[np.ndarray]:
    found, refusals = [], []
    for ntype, table in tables.items():
        owner = "the nodes" if ntype == "node" else f"the {ntype} nodes"
        try:
            found.append(_rows_with(table, name, value, owner))
        except UserError as refusal:
            found.append(np.zeros(len(table), bool))
            refusals.append(str(refusal))
    if len(refusals) == len(tables):
        raise UserError("; ".join(refusals))
    return found


def _by_column(conditions: Any) -> dict[str, list[str]]:
    """From "COL=VALUE", several of those, or a mapping from columns to a value or several."""
    if isinstance(conditions, Mapping):
        return {name: as_texts(v) for name, v in conditions.items()}
    found = defaultdict(list)
    for condition in as_texts(conditions):
        name, equals, value = condition.partition("=")
        if not equals:
            raise UserError(f"--where takes COL=VALUE, not {condition!r}")
        found[name.strip()].append(value.strip())
    return found


def _rows_with(table: pa.Table, name: str, text: str, owner: str) -> np.ndarray:
    """A list has the value if one of its items is it."""
    if name not in table.column_names:
        raise UserError(
            f"--where names the column {name!r}, and {owner} have "
            f"{listed(table.column_names, 20)}. If the node table has it, prepare the graph "
            "again with --overwrite; the run stays valid"
        )
    column = table[name].combine_chunks()
    nested = is_list(column.type)
    values = pc.list_flatten(column) if nested else column
    try:
        equal = pc.equal(values, pa.scalar(text).cast(values.type)).fill_null(False)
    except _UNREADABLE:
        equal = pa.repeat(False, len(values))
    if is_text(values.type) and text.isdecimal():  # pandas writes 1991.0 where a column has gaps
        equal = pc.or_(equal, pc.equal(values, f"{text}.0").fill_null(False))
    rows = np.flatnonzero(equal.to_numpy(zero_copy_only=False))
    if not len(rows):
        present = list(map(str, pc.unique(values).drop_null()[:10_000].to_pylist()))
        near = get_close_matches(text, present, 5, 0.5) or present[:5]
        raise UserError(
            f"none of {owner} has {text!r} in column {name!r}, which holds {listed(near)}"
        )
    found = np.zeros(len(column), bool)
    found[pc.list_parent_indices(column).to_numpy()[rows] if nested else rows] = True
    return found
