"""A user's node table: which column is what, and its rows checked and stored."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from shlex import quote
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from biggae.config import PrepareSettings
from biggae.console import listed, log
from biggae.errors import UserError
from biggae.graph.ids import IdColumn, IdMap
from biggae.graph.row_ids import with_ids, without_ids
from biggae.graph.terms import fit_terms, is_list_of_text, label_lists, looks_tagged, split_tags
from biggae.graph.transform import Column, ScaleFitter, stays_sparse, terms_of
from biggae.io.columns import id_column
from biggae.io.inputs import open_nodes
from biggae.io.source import LOCAL_NUMBER, Batch, blank_to_null, is_number, is_text
from biggae.io.vectors import MAX_FEATURES, is_vector, read_vectors, to_arrow

MAX_CATEGORIES = 1000  # past this a text column is a feature only if --features names it
NODE_COLUMN = "__node__"
Columns = dict[str, pa.ChunkedArray]
NODE_FLAGS = "features", "tags", "text", "label", "names", "within"
_ROW_NUMBERS = re.compile(r"__index_level_\d+__|Unnamed: \d+")


class NodeTable:
    """Reads ids, labels, names and categories on construction, and numbers when stored."""

    def __init__(
        self,
        given: Any,
        settings: PrepareSettings,
        edge_names: list[str],
        linked: list[IdColumn],
        scratch: Path,
    ) -> None:
        """`linked` are the ids that edge lists have of its nodes, under these names."""
        named = _words(settings.features, settings.tags, settings.text)
        aliases = [*edge_names, settings.label or "label", *named]
        source = open_nodes(given, settings.encoding, aliases, scratch)
        self.id = id_column(source, edge_names)
        self._linked = linked
        if not source.named:
            source, self.id = with_ids(source, self._linked)
        self.source, self.settings = source, settings
        self.names = settings.names and source.find(settings.names)
        self.label = self._find_label()
        if self.names and source.head.column(self.names).type.num_fields:
            raise UserError(
                f"--names needs plain values, and {self.names!r} of {source.name} is nested"
            )
        reserved = {self.id, self.names, self.label, source.find("label")}
        self.asked = self._asked_features(reserved)
        self.within = settings.within and source.find(settings.within)
        reserved |= {self.within} - set(self.asked)  # it is the same for all that are compared
        kinds = {
            name: self._kind(name)
            for name in (self.asked if settings.features else source.columns)
            if name not in reserved and not _ROW_NUMBERS.fullmatch(name)
        }
        for flag in ("tags", "text"):
            named = [
                name for word in _words(getattr(settings, flag)) for name in self.matching(word)
            ]
            if leaked := [name for name in named if name in (self.id, self.label)]:
                raise UserError(
                    f"--{flag} names {leaked[0]!r} of {source.name}, its ids or its label"
                )
            kinds |= dict.fromkeys(named, flag)
        for name, kind in kinds.items():
            if kind in ("category", None) and looks_tagged(source.head.column(name)):
                log.info(f"hint: column {name!r} looks like tags; give --tags {quote(name)}")
        text = [name for name, kind in kinds.items() if kind in ("category", "tags", "text")]
        kept = list(dict.fromkeys(name for name in (self.label, self.names, *text) if name))
        ids, parts = [], []
        for batch in source.read(list(dict.fromkeys([self.id, *kept]))):
            ids.append(batch.ids(self.id))
            parts.append({name: self._optional(batch, name) for name in kept})
        self.ids = IdColumn(ids, source.untyped)
        self.rows = sum(map(len, ids))
        if not self.rows:
            raise UserError(f"{source.name} has no rows; leave it out, or give the right file")
        self._text = {name: pa.chunked_array([part[name] for part in parts]) for name in kept}
        self._terms: Columns = {}
        described = (self._describe(name, kind) for name, kind in kinds.items())
        self.features = [column for column in described if column]
        used = {column.name for column in self.features} | {self.id, self.label, self.names}
        self.unused = [name for name in source.columns if name not in used]
        if (width := sum(column.width for column in self.features)) > MAX_FEATURES:
            raise UserError(f"{source.name} has {width:,} features; the limit is {MAX_FEATURES:,}")

    def _find_label(self) -> str | None:
        source = self.source
        if self.settings.label or source.named:
            found = source.find(self.settings.label or "label") or self._lists_of_labels()
            return found if found != self.id else None
        # Without a header, a last column of words after numbers is a class, as in LINQS files.
        *middle, last = [name for name in source.columns if name != self.id] or [self.id]
        words = last not in (self.id, self.names) and self._kind(last) == "category"
        return last if words and all(self._kind(name) == "number" for name in middle) else None

    def _lists_of_labels(self) -> str | None:
        """A column `labels` of lists, unless a flag makes features of it."""
        settings, name = self.settings, self.source.find("labels")
        words = _words(settings.features, settings.tags, settings.text)
        if settings.label or not name or any(name in self.matching(word) for word in words):
            return None
        return name if label_lists(pa.chunked_array([self.source.head.column(name)])) else None

    def _asked_features(self, reserved: set[str | None]) -> list[str]:
        asked = []
        for word in _words(self.settings.features):
            if found := self.source.find(word):
                if found in reserved:
                    raise UserError(
                        f"--features names column {found!r} of {self.source.name}, which holds "
                        "its ids, names or label; these are never features"
                    )
                asked.append(found)
            else:
                asked.extend(self.matching(word))
        return list(dict.fromkeys(asked))

    def matching(self, word: str) -> list[str]:
        """The columns that one word of --features stands for."""
        if found := self.source.find(word):
            return [found]
        if span := re.fullmatch(r"([1-9]\d*)-(\d+)", word):
            return self.source.columns[int(span[1]) - 1 : int(span[2])]
        return fnmatch.filter(self.source.columns, word)

    def _kind(self, name: str) -> str | None:
        values = self.source.head.column(name)
        if is_vector(values.type):
            return "vector"
        if not is_text(values.type):
            return "number" if is_number(values.type) else None
        values = blank_to_null(values).drop_null()
        if not self.source.untyped or not len(values):
            return "category"
        # By majority, so that a typo among numbers is an error and not a new category.
        for kind, pattern in (
            ("vector", r"^\[[^'\"]*\]$"),
            ("number", rf"{LOCAL_NUMBER}|^-?[\d.]+,\d"),
        ):
            if pc.mean(pc.match_substring_regex(values, pattern)).as_py() > 0.5:
                return kind
        return "category"

    @staticmethod
    def _optional(batch: Batch, name: str) -> pa.Array:
        values = batch.column(name)
        return pc.if_else(pc.equal(values, ""), None, values) if is_text(values.type) else values

    def _describe(self, name: str, kind: str | None) -> Column | None:
        if kind == "number":
            return Column(name, "number")
        if kind == "vector":
            return Column(name, "vector", read_vectors(self.source.head, name).shape[1])
        if kind in ("tags", "text"):
            return self._describe_terms(name, "tags" if kind == "tags" else "text")
        if kind == "category":
            values = pc.unique(self._text[name]).drop_null()
            repeats = len(values) <= min(MAX_CATEGORIES, max(self.rows // 2, min(self.rows - 1, 5)))
            filled = 3 * self._text[name].null_count <= self.rows or self.settings.missing == "zero"
            if len(values) and ((repeats and filled) or name in self.asked):
                return Column(name, "category", len(values), categories=sorted(values.to_pylist()))
        elif name in self.asked:
            raise UserError(
                f"{self.source.name}: column {name!r} has type "
                f"{self.source.head.column(name).type}; a feature is a number, a list of numbers "
                "or text"
            )
        return None

    def _describe_terms(self, name: str, kind: Literal["tags", "text"]) -> Column:
        values = self._text[name]
        if not (is_text(values.type) or (kind == "tags" and is_list_of_text(values.type))):
            raise UserError(
                f"--{kind} needs text, and {name!r} of {self.source.name} has type {values.type}"
            )
        self._terms[name] = split_tags(values, name) if kind == "tags" else values
        terms, rarity = fit_terms(kind, self._terms[name])
        if not terms:
            raise UserError(
                f"no two rows of {self.source.name} share a word in {name!r}; drop it from --{kind}"
            )
        return Column(name, kind, len(terms), categories=terms, rarity=rarity)

    def attributes(self, id_map: IdMap) -> tuple[Columns, Columns]:
        """In node order: the label and name, and under their own names the columns that are no
        features, for `--where`.
        """
        nodes = id_map.index(self.ids.chunks)
        row_of_node = np.full(len(id_map), -1)
        row_of_node[nodes[::-1]] = np.arange(len(nodes))[::-1]
        if len(repeats := np.flatnonzero(row_of_node[nodes] != np.arange(len(nodes)))):
            self._refuse_row(int(repeats[0]), "has an earlier row too; keep one row per id")
        rows = pa.array(row_of_node, mask=row_of_node < 0)
        attributes = {"label": self._text[self.label].take(rows)} if self.label else {}
        if self.names:
            attributes["name"] = self._text[self.names].cast(pa.string()).take(rows)
        head = self.source.head
        names = [name for name in self.unused if _can_filter(head.column(name))]
        batches = self.source.read(names) if names else ()
        parts = [[self._optional(batch, name) for name in names] for batch in batches]
        others = {
            name: pa.chunked_array(chunks) for name, *chunks in zip(names, *parts, strict=True)
        }
        for name in filter(None, (self.label, self.names)):
            if name not in attributes:
                others[name] = self._text[name]
        return attributes, {name: column.take(rows) for name, column in others.items()}

    def groups(self) -> IdColumn:
        """Each row's value for --within."""
        assert self.within
        found = []
        for batch in self.source.read([self.within]):
            values = self._optional(batch, self.within)
            batch.refuse(values.is_null(nan_is_null=True), self.within, "is no group; fill it in")
            as_ids = is_number(values.type) and not pa.types.is_boolean(values.type)
            as_ids |= bool(values.type.num_fields)  # which it refuses
            found.append(batch.ids(self.within) if as_ids else values.cast(pa.string()))
        return IdColumn(found, self.source.untyped)

    def _refuse_row(self, row: int, problem: str) -> None:
        for batch in self.source.read([self.id]):
            if row < len(batch):
                batch.fail(row, self.id, problem)
            row -= len(batch)

    def store_features(self, path: Path, id_map: IdMap) -> dict[str, int]:
        """Write the feature columns, checked but not yet transformed, and fit the transform."""
        counts = {"nonzeros": 0, "missing_values": 0, "missing_rows": 0}
        standardised: list[str] = []
        if self.features:
            nodes = id_map.index(self.ids.chunks)
            counts["missing_rows"] = self._count_absent(nodes, id_map)
            standardised = self._write_rows(path, nodes, counts)
        roles = {"ids": [self.id], "features": [column.name for column in self.features]}
        roles["standardised"] = standardised
        for role, kind in {"one-hot": "category", "tags": "tags", "words": "text"}.items():
            roles[role] = [column.name for column in self.features if column.kind == kind]
        roles["label"] = [self.label] if self.label else []
        roles["names"], roles["within"] = ([c] if c else [] for c in (self.names, self.within))
        roles["unused"] = [name for name in self.unused if name != self.within]
        described = "; ".join(f"{role}: {listed(got, 5)}" for role, got in roles.items() if got)
        log.info(f"{self.source.name}: {self.source.layout}; {described}")
        return counts

    def _count_absent(self, nodes: np.ndarray, id_map: IdMap) -> int:
        absent = np.flatnonzero(np.bincount(nodes, minlength=len(id_map)) == 0)
        if len(absent) and self.settings.missing == "error":
            raise UserError(
                f"{self.source.name} has no feature row for {len(absent):,} of the nodes, such as "
                f"{listed(id_map.ids.take(absent[:5]).to_pylist())}; add them or give "
                "--missing zero"
            )
        if 3 * len(absent) > len(id_map):
            self._doubt_ids(nodes, id_map)
        return len(absent)

    def _doubt_ids(self, nodes: np.ndarray, id_map: IdMap) -> None:
        """With --missing zero, nothing else would tell that its ids are not the edge list's."""
        linked = id_map.index([chunk for column in self._linked for chunk in column.chunks])
        if 2 * (shared := int(np.isin(nodes, linked).sum())) < len(nodes):
            if not self.source.named and (not shared or len(nodes) == len(np.unique(linked))):
                raise without_ids(self.source)
            log.warning(f"only {shared:,} of {len(nodes):,} ids in {self.source.name} have an edge")

    def _write_rows(self, path: Path, nodes: np.ndarray, counts: dict[str, int]) -> list[str]:
        numbers = [column.name for column in self.features if column.kind == "number"]
        fitter = ScaleFitter(self.features) if numbers else None
        sparse: dict[str, bool] = {}
        writer, start = None, 0
        try:
            for batch in self.source.read([self.id, *(column.name for column in self.features)]):
                if not len(batch):
                    continue
                stored = {NODE_COLUMN: nodes[start : start + len(batch)]}
                for column in self.features:
                    if column.name in self._terms:  # an empty one is no missing value
                        stored[column.name] = self._terms[column.name][start : start + len(batch)]
                        counts["nonzeros"] += terms_of(stored[column.name], column).nnz
                    else:
                        stored[column.name] = self._checked(batch, column, sparse, counts)
                if fitter:
                    fitter.watch(np.column_stack([stored[name] for name in numbers]))
                table = pa.table(stored)
                writer = writer or pq.ParquetWriter(path, table.schema, use_dictionary=False)
                writer.write_table(table)
                start += len(batch)
        finally:
            if writer:
                writer.close()
        return fitter.fit() if fitter else []

    def _checked(
        self, batch: Batch, column: Column, sparse: dict[str, bool], counts: dict[str, int]
    ) -> Any:
        """One feature column in its stored form. `sparse` keeps that form the same throughout."""
        name = column.name
        if column.kind == "category":
            stored = self._optional(batch, name).cast(pa.string())
            values = np.where(stored.is_null().to_numpy(zero_copy_only=False), np.nan, 1)
        elif column.kind == "number":
            stored = values = batch.numbers(name)
        else:
            matrix: Any = read_vectors(batch, name, column.width)
            dense = isinstance(matrix, np.ndarray)
            values = matrix.ravel() if isinstance(matrix, np.ndarray) else matrix.data
            density = np.count_nonzero(values) / (len(batch) * column.width)
            if sparse.setdefault(name, not dense or stays_sparse(column.width, density)):
                from scipy.sparse import csr_array

                matrix = csr_array(matrix)
                values = matrix.data
            stored = to_arrow(matrix)

        def refuse(wrong: np.ndarray, problem: str) -> None:
            if wrong.any():
                at = int(wrong.argmax())
                if sparse.get(name):
                    batch.fail(int(np.searchsorted(matrix.indptr, at, "right")) - 1, name, problem)
                batch.fail(at // column.width if column.kind == "vector" else at, name, problem)

        refuse(np.abs(values) > np.finfo(np.float32).max, "is infinite as float32; rescale it")
        missing = np.isnan(values)
        if self.settings.missing == "error":
            refuse(missing, "is or holds a missing value (NaN); fill it in or give --missing zero")
        counts["missing_values"] += int(missing.sum())
        counts["nonzeros"] += int(np.count_nonzero(values))
        return stored


def _can_filter(values: pa.Array) -> bool:
    """Plain values, or lists of words or of whole numbers."""
    kind = values.type
    numbered = pa.types.is_list(kind) and pa.types.is_integer(kind.value_type)
    return not pa.types.is_nested(kind) or numbered or is_list_of_text(kind)


def _words(*lists: str | None) -> list[str]:
    return [word.strip() for text in lists for word in (text or "").split(",") if word.strip()]


def for_type(settings: PrepareSettings, ntype: str, ntypes: Sequence[str]) -> PrepareSettings:
    """`dst:title` or `film:title` names a column of one type's table alone."""
    chosen: dict[str, Any] = {}
    prefixes = tuple(f"{name}:" for name in ntypes)
    for name in NODE_FLAGS:
        if getattr(settings, name) and ntypes[1:]:
            words = (word.removeprefix(f"{ntype}:") for word in _words(getattr(settings, name)))
            chosen[name] = ",".join(w for w in words if not w.startswith(prefixes)) or None
    return replace(settings, **chosen)


def check_requested_columns(tables: Mapping[str, NodeTable], settings: PrepareSettings) -> None:
    """Each column that a flag names must be in one of the tables: a type may lack it."""
    for name in NODE_FLAGS:
        value = getattr(settings, name)
        for word in (
            _words(value) if name in ("features", "tags", "text") else filter(None, [value])
        ):
            if not any(t.matching(word.strip().removeprefix(f"{n}:")) for n, t in tables.items()):
                next(iter(tables.values())).source.require(word, f"--{name}")
