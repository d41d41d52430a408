"""A user's list of ids."""

import csv
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from biggae.files import local_path
from biggae.io import remote
from biggae.io.columns import id_column, known_id
from biggae.io.formats import FORMATS
from biggae.io.inputs import is_path, open_nodes
from biggae.io.text import BLOCK, text_blocks


def read_ids(given: Any, encoding: str) -> pa.Array:
    """A table with a column of ids, a text file with one on each line, or a Python sequence."""
    if not is_path(given):
        return pa.array([str(value) for value in np.asarray(given, object).ravel()], pa.string())
    if remote.is_remote(given):
        with TemporaryDirectory() as scratch:
            return read_ids(remote.download(given, Path(scratch)), encoding)
    path = local_path(given)
    if path.is_file() and not any(
        f.names and re.search(f"{f.names}$", path.name.lower()) for f in FORMATS.values()
    ):
        text = "".join(block for _, block in text_blocks(path, str(given), encoding, BLOCK))
        lines = [line.strip() for line in text.split("\n") if line.strip(" \t,;")]
        lines = [line for line in lines if not line.startswith("# ")]
        header = lines[0].replace(";", ",").replace("\t", ",").split(",") if lines else []
        if len(header) == 1 or not known_id(header):
            # An id may hold spaces and commas, so a line is never split.
            ids = [next(csv.reader([line]))[0] if line[0] == '"' else line for line in lines]
            return pa.array(ids[bool(known_id(ids[:1])) :], pa.string())
    with TemporaryDirectory() as scratch:
        source = open_nodes(given, encoding, [], Path(scratch))
        column = id_column(source)
        parts = [batch.ids(column).cast(pa.string()) for batch in source.read([column])]
    return pa.concat_arrays([pa.array([], pa.string()), *parts])
