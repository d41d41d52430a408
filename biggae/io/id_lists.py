"""A user's list of ids."""

import csv
import re
from collections.abc import Iterator, Sequence, Set, ValuesView
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from biggae.files import local_path
from biggae.io import remote
from biggae.io.columns import id_column, known_id
from biggae.io.dialect import next_row
from biggae.io.formats import FORMATS
from biggae.io.inputs import is_path, open_nodes
from biggae.io.text import BLOCK, text_blocks


def as_texts(values: Any) -> list[str]:
    """One value, or any collection of them."""
    values = list(values) if isinstance(values, Set | Iterator | ValuesView) else values
    return [str(value) for value in np.asarray(values, object).ravel()]


def read_ids(given: Any, encoding: str, aliases: Sequence[str] = ()) -> pa.Array:
    """A table with a column of ids, a text file with one on each line, or a Python collection.

    `aliases` are further names for that column.
    """
    if not is_path(given):
        return pa.array(as_texts(given), pa.string())
    if remote.is_remote(given):
        with TemporaryDirectory() as scratch:
            return read_ids(remote.download(given, Path(scratch)), encoding, aliases)
    path = local_path(given)
    if path.is_file() and not any(
        f.names and re.search(f"{f.names}$", path.name.lower()) for f in FORMATS.values()
    ):
        text = "".join(block for _, block in text_blocks(path, str(given), encoding, BLOCK))
        lines = [line.strip() for line in text.split("\n") if line.strip(" \t,;")]
        lines = [line for line in lines if not line.startswith("# ")]
        header = lines[0].replace(";", ",").replace("\t", ",").split(",") if lines else []
        header = [name.strip('" ') for name in header]
        named = bool(known_id(header) or set(header) & set(aliases))
        if len(header) == 1 or not named:
            # An id may hold spaces and commas, so a line is never split.
            ids = [_unquoted(line) if line[0] == '"' else line for line in lines]
            return pa.array(ids[named:], pa.string())
    with TemporaryDirectory() as scratch:
        source = open_nodes(given, encoding, aliases, Path(scratch))
        column = id_column(source, aliases)
        parts = [batch.ids(column).cast(pa.string()) for batch in source.read([column])]
    return pa.concat_arrays([pa.array([], pa.string()), *parts])


def _unquoted(line: str) -> str:
    return (next_row(csv.reader([line])) or [""])[0]
