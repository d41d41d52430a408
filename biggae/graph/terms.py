"""Columns of tags and of free text, as sparse features."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.io.source import is_text

MOST_TERMS = 20_000  # of one column; the commonest are kept


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def is_list_of_text(kind: pa.DataType) -> bool:
    return is_list(kind) and is_text(kind.value_type)


def looks_tagged(values: pa.Array) -> bool:
    if not is_text(values.type):
        return is_list_of_text(values.type)
    return (pc.mean(pc.match_substring_regex(values, r"\w\|\w|^\[['\"]")).as_py() or 0) > 0.1


def split_tags(values: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Lists as they are; text by bars, or else by semicolons, or else by commas."""
    if not is_text(values.type):
        return values.cast(pa.list_(pa.string()))
    if name.endswith(":token_seq"):  # RecBole's word for tags split by spaces
        return pc.utf8_split_whitespace(values.cast(pa.string()))
    separator = next((s for s in "|;," if pc.any(pc.match_substring(values, s)).as_py()), "|")
    edge = r"""[\s'"]*"""  # pandas writes a list as ['a', 'b']
    bare = pc.replace_substring_regex(values, rf"^\s*\[{edge}|{edge}\]\s*$", "")
    return pc.split_pattern_regex(
        pc.utf8_trim_whitespace(bare.cast(pa.string())), rf"{edge}[{separator}]{edge}"
    )


def label_lists(values: pa.ChunkedArray) -> pa.Array | None:
    """If a node may have several: as lists, or as text such as a|b or [1, 2]."""
    if is_text(values.type):  # a comma or a bracket may be part of one class's name
        barred = pc.any(pc.match_substring_regex(values, r"\S ?\| ?\S")).as_py()
        if barred or pc.all(pc.match_substring_regex(values, r"^(\[.*\])?$")).as_py():
            values = split_tags(values, "label")
    nested = is_list(values.type) or pa.types.is_fixed_size_list(values.type)
    return values.combine_chunks() if nested else None


def vectoriser(kind: str, vocabulary: list[str] | None = None) -> Any:
    from sklearn.feature_extraction.text import CountVectorizer

    options = {"analyzer": _tags} if kind == "tags" else {"strip_accents": "unicode"}
    return CountVectorizer(
        vocabulary=vocabulary, binary=kind == "tags", dtype=np.float32, **options
    )


def _tags(tags: Iterable[str | None]) -> Iterable[str]:
    return filter(None, tags)


def documents(values: pa.Array) -> list:
    return [value or "" for value in values.to_pylist()]


def fit_terms(kind: str, values: pa.ChunkedArray) -> tuple[list[str], list[float]]:
    """The vocabulary, and for text each word's inverse document frequency."""
    analyse, counts = vectoriser(kind).build_analyzer(), Counter[str]()
    for start in range(0, len(values), 10_000):
        for document in documents(values[start : start + 10_000]):
            counts.update(set(analyse(document)))
    shared = [term for term in counts if counts[term] > 1 or kind == "tags"]  # or it links nothing
    terms = sorted(sorted(shared, key=lambda term: (-counts[term], term))[:MOST_TERMS])
    rarity = 1 + np.log((1 + len(values)) / (1 + np.array([counts[term] for term in terms])))
    return terms, rarity.round(4).tolist() if kind == "text" else []


def term_matrix(kind: str, terms: list[str], rarity: list[float], values: pa.Array) -> Any:
    """A 1 for each tag, or TF-IDF of unit length. Unknown terms are left out."""
    from sklearn.preprocessing import normalize

    counts = vectoriser(kind, terms).transform(documents(values))
    if kind == "tags":
        return counts
    return normalize(counts.multiply(np.array(rarity, np.float32)).tocsr())
