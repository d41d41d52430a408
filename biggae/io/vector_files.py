"""Embeddings as a table, as numpy's matrix, or as word2vec's text."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.console import listed, log
from biggae.errors import UserError
from biggae.files import PathLike, new_file, without_credentials
from biggae.io.outputs import EMBEDDINGS, IDS, Notes, write_receipt, write_tables
from biggae.io.vectors import ids_beside

WHITE_SPACE = r"[\s\pZ\x0b\x1c-\x1f\x85]"  # all that Python splits at
NUMBERS_AT_ONCE = 1 << 22


def check_form(output: PathLike, sigma: bool, in_parts: bool = False) -> None:
    if (suffix := Path(without_credentials(str(output))).suffix.lower()) not in _WRITERS:
        return
    if sigma:
        raise UserError(f"a {suffix} file has one vector for a node; for --sigma, write .parquet")
    if in_parts:
        raise UserError(f"ranks write a folder of parquet; for a {suffix} file, run embed alone")


def write_vectors(
    path: Path, tables: Iterable[pa.Table], shape: tuple[int, int], notes: Notes
) -> None:
    """In the form that the suffix names. The tables have `id`, `embedding` and perhaps `side`."""
    if not (write := _WRITERS.get(path.suffix.lower())):
        write_tables(path, EMBEDDINGS, tables, notes)
        return
    ids = ids_beside(path)
    with new_file(path) as partial:
        with partial.open("wb") as file:
            labels = write(file, tables, shape)
        write_receipt(path, partial, {"kind": EMBEDDINGS} | notes)
        if ids:  # a kill may leave either file alone, but never beside the other's predecessor
            with new_file(ids) as whole_ids:
                write_tables(whole_ids, IDS, labels)
                path.unlink(missing_ok=True)
            log.info(f"the ids of its rows are in {ids.name}")


def _matrix(file: BinaryIO, tables: Iterable[pa.Table], shape: tuple[int, int]) -> list[pa.Table]:
    header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    labels = []
    for table in tables:
        file.write(table["embedding"].combine_chunks().flatten().to_numpy())
        labels.append(table.drop_columns("embedding"))
    return labels


def _word2vec(file: BinaryIO, tables: Iterable[pa.Table], shape: tuple[int, int]) -> list[pa.Table]:
    """A key ends at the first space, and must tell the sides and types apart."""
    file.write("{} {}\n".format(*shape).encode())
    labels, respelt = [], 0
    for table in tables:
        for rows in table.to_batches(NUMBERS_AT_ONCE // shape[1]):
            ids = rows["id"].cast(pa.string())
            prefixes = (rows[name] for name in ("side", "type") if name in rows.column_names)
            ids = pc.binary_join_element_wise(*prefixes, ids, ":")
            keys = pc.replace_substring_regex(ids, WHITE_SPACE, "_")
            numbers = pc.binary_join(rows["embedding"].cast(pa.list_(pa.string())), " ")
            lines = pc.binary_join_element_wise(keys, numbers, " ")
            file.writelines(line + b"\n" for line in lines.cast(pa.binary()).to_pylist())
            labels.append(pa.table({"id": keys}))
            respelt += pc.not_equal(keys, ids).true_count
    if respelt:
        counts = pa.concat_tables(labels)["id"].value_counts()
        if shared := counts.field("values").filter(pc.greater(counts.field("counts"), 1))[:5]:
            raise UserError(
                f"a .vec file has _ for a space, so several ids would be {listed(shared.tolist())}"
                "; write .npy or .parquet"
            )
        log.warning(f"a .vec file's keys hold no space, so {respelt:,} ids have _ in its place")
    return labels


_WRITERS = {".npy": _matrix, ".vec": _word2vec}
