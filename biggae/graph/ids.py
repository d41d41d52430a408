"""The map from a user's ids to node numbers, and the hashes that the split is drawn from."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.console import log
from biggae.errors import UserError
from biggae.io.source import MAX_NODES, is_text
from biggae.io.spelling import (
    FLOAT,
    INTEGER,
    are_integers,
    as_whole_numbers,
    may_be_rounded,
    unescaped,
)

FEW_IDS = 64


@dataclass
class IdColumn:
    chunks: list[pa.Array]
    untyped: bool  # read from text, so that it may hold integers


class IdMap:
    """Numbers the distinct ids of one side in sorted order."""

    def __init__(self, columns: Sequence[IdColumn]) -> None:
        chunks = [chunk for column in columns for chunk in column.chunks if len(chunk)]
        typed = (chunk for column in columns if not column.untyped for chunk in column.chunks)
        declared = [chunk for chunk in typed if len(chunk) and is_text(chunk.type)]
        self._table: np.ndarray | None = None
        self._key_type = _common_type([chunk.type for chunk in chunks])
        if not is_text(self._key_type) and self._index_directly(chunks):
            return
        ids = self._keys = pc.unique(self._as_keys(chunks))
        if is_text(ids.type):
            ids = _without_floats(ids, declared)
            ids = ids if declared else as_integers(ids)
        # Several keys may spell one id.
        self._numbers = pc.rank(ids, tiebreaker="dense").to_numpy().astype(np.int32) - 1
        places = np.empty(self._numbers.max(initial=-1) + 1, np.int64)
        places[self._numbers] = np.arange(len(ids))
        self.ids = ids.take(places)
        large = any(chunk.type == pa.large_string() for chunk in declared)
        if is_text(ids.type) and ids.nbytes < 2**31 and not large:
            self.ids = self.ids.cast(pa.string())

    def __len__(self) -> int:
        return len(self.ids)

    def index(self, chunks: Sequence[pa.Array]) -> np.ndarray:
        """Node numbers of ids that the map was built from. Pass many: a call may build a hash."""
        keys = self._as_keys(chunks)
        if self._table is not None:
            return self._table[keys.to_numpy().astype(np.int64, copy=False) - self._lowest]
        return self._numbers[pc.index_in(keys, self._keys).to_numpy()]

    def find(self, chunks: Sequence[pa.Array]) -> np.ndarray:
        """Of any ids. An unknown one stays negative when its type's start is added."""
        found = np.concatenate([find_ids(chunk, self.ids) for chunk in chunks])
        return np.where(found < 0, -MAX_NODES - 1, found)

    def _as_keys(self, chunks: Sequence[pa.Array]) -> pa.ChunkedArray:
        kept = [chunk.cast(self._key_type) for chunk in chunks if len(chunk)]
        return pa.chunked_array(kept, self._key_type)

    def _index_directly(self, chunks: list[pa.Array]) -> bool:
        """Integers in a narrow range need no hashing: a table has a place for each."""
        keys = self._as_keys(chunks)
        low, high = pc.min_max(keys).as_py().values()
        if low is None or high >= 2**63 or high - low >= min(4 * len(keys) + 1024, 1 << 28):
            return False
        present = np.zeros(high - low + 1, bool)
        for chunk in keys.chunks:
            present[chunk.to_numpy().astype(np.int64, copy=False) - low] = True
        self._lowest, self._table = low, np.cumsum(present, dtype=np.int32) - np.int32(1)
        self.ids = pa.array(np.flatnonzero(present) + low).cast(self._key_type)
        return True


def _common_type(kinds: list[pa.DataType]) -> pa.DataType:
    if any(map(is_text, kinds)) or (pa.uint64() in kinds and len(set(kinds)) > 1):
        return pa.large_string()
    return kinds[0] if len(set(kinds)) == 1 else pa.int64()


def _without_floats(keys: pa.Array, declared: list[pa.Array]) -> pa.Array:
    """Floats become integers if all ids are whole numbers. Among other text they may be codes."""
    floats = keys.filter(pc.match_substring_regex(keys, FLOAT))
    if not len(floats) or not all(map(are_integers, declared)):
        return keys
    if not are_integers(plain := as_whole_numbers(keys)):
        return keys
    if len(rounded := floats.filter(may_be_rounded(floats))):
        raise UserError(
            f"the id {rounded[0].as_py()!r} was saved as a float, and may have lost digits; save "
            "the ids again as integers or text"
        )
    log.info(f"ids such as {floats[0].as_py()!r} are read as whole numbers")
    return plain


def as_integers(text: pa.Array) -> pa.Array:
    """Integers if every id is written exactly as its number would be, else the text."""
    if are_integers(text):
        for kind in (pa.int64(), pa.uint64()):
            try:
                return text.cast(kind)
            except pa.ArrowInvalid:
                continue
    return text


def find_ids(wanted: pa.Array | pa.ChunkedArray, known: pa.ChunkedArray) -> np.ndarray:
    """Positions of `wanted` in `known`, or -1. The integer 7 and the text "7" are one id."""
    if is_text(known.type) and not is_text(wanted.type):
        plain = as_whole_numbers(known)  # a stored graph may have kept `3.0` as text
        known = plain if are_integers(plain) else known
    kind = known.type if wanted.type == known.type else pa.large_string()

    def search(ids: pa.Array) -> np.ndarray:
        found = pc.index_in(ids.cast(kind), known.cast(kind))
        return found.fill_null(-1).to_numpy().astype(np.int64)

    return _in_any_spelling(search, wanted, known.type)


def find_sorted(wanted: pa.Array, known: pa.Array) -> np.ndarray:
    """`find_ids` among sorted ids, which for a few needs no pass over them."""
    if len(wanted) > FEW_IDS or wanted.null_count:
        return find_ids(wanted, known)

    def find(text: str) -> int:
        if not (is_text(known.type) or re.match(INTEGER, text)):
            return -1
        id_ = text if is_text(known.type) else int(text)
        place = bisect_left(known, id_, key=lambda scalar: scalar.as_py())
        return place if place < len(known) and known[place].as_py() == id_ else -1

    def search(ids: pa.Array) -> np.ndarray:
        return np.array([find(str(id_)) for id_ in ids.to_pylist()], np.int64)

    return _in_any_spelling(search, wanted, known.type)


def _in_any_spelling(
    search: Callable[[pa.Array], np.ndarray], wanted: pa.Array, among: pa.DataType
) -> np.ndarray:
    """An id that is not there as it is written may be there as another tool writes it."""
    found = search(wanted)
    if is_text(wanted.type) and (missed := found < 0).any():
        written = wanted.filter(missed)
        written = written.combine_chunks() if isinstance(written, pa.ChunkedArray) else written
        if not (plain := respelt(written, among)).equals(written):
            found[missed] = search(plain)
    return found


def respelt(text: pa.Array, among: pa.DataType) -> pa.Array:
    """Without biggae's apostrophe against formulas, and among integers without a float's form."""
    return unescaped(text) if is_text(among) else as_whole_numbers(unescaped(text))


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, on uint64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def hash_ids(ids: pa.ChunkedArray, chunk: int = 1 << 14) -> np.ndarray:
    """A 64-bit hash of each id's text. Stored splits depend on it, so it never changes."""
    hashes = np.empty(len(ids), np.uint64)
    for start in range(0, len(ids), chunk):
        text = ids[start : start + chunk].cast(pa.large_string()).combine_chunks()
        _, offset_buffer, data = text.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64)[text.offset :][: len(text) + 1]
        letters = np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]]
        offsets = offsets - offsets[0]
        places = np.arange(len(letters)) - np.repeat(offsets[:-1], np.diff(offsets))
        terms = mix((places * 256 + letters).view(np.uint64))
        hashes[start : start + chunk] = np.add.reduceat(terms, offsets[:-1])
    return hashes
