"""Between node numbers and the ids and names that users know."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.config import PairSettings, TableSettings
from biggae.console import listed, log
from biggae.errors import UserError
from biggae.graph import Graph, Nodes, NodeType, Reading, Schema
from biggae.graph.edges import edge_weights
from biggae.graph.ids import as_integers, find_ids, find_sorted, respelt
from biggae.io.columns import end_columns, known_ends
from biggae.io.id_lists import read_ids
from biggae.io.inputs import is_path, open_edges
from biggae.io.source import Batch, Source, is_text
from biggae.io.vectors import to_arrow
from biggae.serving.links import Links

MAX_RELATIVE_WEIGHT = 1e12  # so that a vector's squared length stays within float32


class EdgeList(NamedTuple):
    nodes: np.ndarray  # 2 × n, with -1 for an unknown id
    unknown: list[list[str]]  # each end's, in order
    weights: np.ndarray  # on the graph's scale; 0 for a row that --min-weight drops
    relations: np.ndarray  # -1 where the list has no column of them


class Labels(NamedTuple):
    ids: pa.Array
    names: pa.Array | None


def link_table(src: Labels, dst: Labels, scores: np.ndarray, **more: Any) -> pa.Table:
    """src, dst, score, the further columns, and names if the graph has them."""
    names = {"src_name": src.names, "dst_name": dst.names}
    columns = {"src": src.ids, "dst": dst.ids, "score": scores} | more
    return pa.table(columns | {key: name for key, name in names.items() if name is not None})


class Side(NamedTuple):
    """The nodes at one end of an edge type, as --side names them."""

    name: str  # "src" or "dst", or "node" where the two ends are alike
    ntype: NodeType
    etype: int | None  # that leaves them. None for the vectors that all relations start from


class Directory:
    """`tables` has, by node type, `id` and perhaps `name` in node order. `path` is for messages."""

    def __init__(
        self, schema: Schema, tables: dict[str, pa.Table], path: Path, reading: Reading
    ) -> None:
        self.schema = schema
        self.reading = reading
        self.relations = schema.relations
        self.path = path
        self.tables = {ntype: table.combine_chunks() for ntype, table in tables.items()}
        self._ids = {ntype: table["id"].chunk(0) for ntype, table in self.tables.items()}
        named = {ntype: t for ntype, t in self.tables.items() if "name" in t.column_names}
        self._names = {ntype: table["name"].chunk(0) for ntype, table in named.items()}

    @classmethod
    def of(cls, graph: Graph) -> Self:
        tables = {ntype.name: graph.nodes(ntype) for ntype in graph.node_types}
        return cls(graph.schema, tables, graph.path, graph.reading)

    def sides(self, relation: Any, side: str | None = None) -> list[Side]:
        """Those that --relation and --side choose. Of several relations, none need be named."""
        schema = self.schema
        if relation is None and self.relations[1:]:
            if side and schema.directed:
                raise UserError(
                    "--side needs --relation here: each relation has its own src and dst vectors"
                )
            sides = [Side(ntype.name, ntype, None) for ntype in schema.node_types]
        else:
            number = self.relation(relation)
            names = ["node"] if schema.symmetric else ["src", "dst"]
            etypes = (schema.etype(number, end) for end in (0, 1))
            sides = [Side(n, schema.ends(e)[0], e) for n, e in zip(names, etypes, strict=False)]
        if side and side not in [one.name for one in sides if one.name != "node"]:
            raise UserError(
                "--side takes src or dst, and needs a graph prepared with --bipartite or --directed"
            )
        return [one for one in sides if side in (None, one.name)]

    def relation(self, name: Any) -> int:
        """The number of --relation, which a graph needs if it has several."""
        names = list(map(str, self.relations))
        if name is None and len(names) > 1:
            raise UserError(
                f"{self.path} has {len(names):,} relations; give --relation one of "
                f"{listed(names, 5)}"
            )
        if name is not None and str(name) not in names:
            raise UserError(f"--relation {name!r:.200} {self._unknown_relation(str(name))}")
        return 0 if name is None else names.index(str(name))

    def _unknown_relation(self, name: str) -> str:
        if not (names := list(map(str, self.relations))):
            return f"needs a graph prepared with --relation, and {self.path} is not"
        holding = [known for known in names if name.casefold() in known.casefold()]
        near = list(dict.fromkeys(holding + get_close_matches(name[:200], names, 5, 0.4)))[:5]
        shown = ", ".join(map(repr, near or names[:5]))
        return f"is no relation of {self.path}; {'the nearest' if near else 'some'} are {shown}"

    def find(self, wanted: pa.Array, ntype: NodeType) -> np.ndarray:
        """Node numbers, by id or else by name, or -1."""
        found, names = find_sorted(wanted, self._ids[ntype.name]), self._names.get(ntype.name)
        if names is not None and (unknown := found < 0).any():
            asked = wanted.filter(unknown).cast(pa.string())
            counts = names.filter(pc.is_in(names, asked)).value_counts()
            if shared := [entry["values"] for entry in counts.to_pylist() if entry["counts"] > 1]:
                raise UserError(f"several nodes have the name {listed(shared)}; give the id")
            found[unknown] = find_ids(asked, names)
        return np.where(found < 0, -1, found + ntype.start)

    def require(
        self, wanted: pa.Array, sides: list[Side], place: str = "", guess: bool = True
    ) -> tuple[Side, np.ndarray]:
        """The side that has these ids, and their nodes. The second is tried if the first has none.

        Unless it may `guess`, an integer is never taken for a dst id: an unknown user is no item.
        """
        chosen, other = sides[0], sides[-1]
        nodes, has_other = self.find(wanted, chosen.ntype), other.ntype != chosen.ntype
        if has_other and len(nodes) and (nodes < 0).all():
            found = self.find(wanted, other.ntype)
            integers = not any(is_text(ids.type) for ids in self._ids.values())
            numbered = integers and (find_sorted(wanted, self._ids["dst"]) >= 0).any()
            if (found >= 0).any() and (guess or not numbered):
                chosen, nodes = other, found
                if numbered:
                    log.warning(f"no src node has the id {wanted[0]}; answering for the dst side")
        if (nodes < 0).any():
            mend = "; for the other side, give --side dst" * (has_other and chosen.name == "src")
            unknown = listed(wanted.filter(nodes < 0).to_pylist())
            raise UserError(f"{place}{unknown} {self._unknown(chosen.ntype)}{mend}")
        return chosen, nodes

    def read_ids(self, given: Any, encoding: str, side: str | None) -> pa.Array:
        """A list of ids, whose header may be the name that they had in the user's files."""
        ids = self.reading.ids
        names = [ids.get(side or "src", "id"), *ids.values(), *self.reading.ends]
        return read_ids(given, encoding, [name for name in names if not name.isdecimal()])

    def edges(self, given: Any, settings: PairSettings, all_known: bool = True) -> np.ndarray:
        """From any form of edge list. Unless `all_known`, -1 marks an unknown id."""
        found, asked = self.edge_list(given, settings, (all_known,) * 2), settings.relation
        relations, column = found.relations, self.reading.relation
        if (relations < 0).any() or not self.relations:
            if asked is None and self.relations[1:]:
                raise UserError(
                    f"the pairs need a column {column!r}, or give --relation for them all"
                )
            relations = np.full_like(relations, self.relation(asked))
        elif asked not in (None, column) and (relations != self.relation(asked)).any():
            raise UserError(
                f"the pairs have other relations than --relation {asked!r}; drop the flag"
            )
        return np.vstack([found.nodes, self.schema.etype(relations)])

    def edge_list(
        self,
        given: Any,
        settings: TableSettings,
        required: tuple[bool, bool],
        weighed: bool = False,
    ) -> EdgeList:
        """A `required` end may have no unknown id."""
        parts, weights = [np.empty((2, 0), np.int64)], [np.empty(0)]
        relations = [np.empty(0, np.int64)]
        unknown, reading = [list[str](), list[str]()], self.reading
        with TemporaryDirectory() if is_path(given) else nullcontext("") as scratch:
            form = self.schema.bipartite, self.schema.directed
            source = open_edges(given, settings, *form, Path(scratch), reading.ends)
            columns, weight, relation = self._columns(source, settings, weighed)
            if is_path(given):
                log.info(f"{source.name}: {source.layout}; ids in columns {listed(columns)}")
            for batch in source.edges(columns, list(filter(None, [weight, relation]))):
                relations.append(self._relations_in(batch, relation))
                parts.append(np.empty((2, len(batch)), np.int64))
                weights.append(np.ones(len(batch)))
                if weight:
                    weights[-1] = self._weights_in(batch, weight)
                for end, (name, ntype) in enumerate(zip(columns, self.schema.ends(0), strict=True)):
                    ids = batch.ids(name)
                    parts[-1][end] = self.find(ids, ntype)
                    if (missing := parts[-1][end] < 0).any():
                        if required[end]:
                            batch.refuse(missing, name, self._unknown(ntype))
                        new = ids.filter(missing).cast(pa.string())
                        new = respelt(new, self._ids[ntype.name].type)
                        unknown[end] += new.to_pylist()
        return EdgeList(np.hstack(parts), unknown, np.hstack(weights), np.hstack(relations))

    def _weights_in(self, batch: Batch, column: str) -> np.ndarray:
        weights = edge_weights(batch, column, self.reading.min_weight)
        mean = self.reading.mean_weight
        problem = f"is over {MAX_RELATIVE_WEIGHT:g} times the graph's mean weight; rescale it"
        batch.refuse(weights / MAX_RELATIVE_WEIGHT > mean, column, problem)
        return weights / mean

    def _relations_in(self, batch: Batch, column: str | None) -> np.ndarray:
        if column is None:
            return np.full(len(batch), -1)
        given = batch.ids(column)
        found = find_ids(given, as_integers(pa.array(map(str, self.relations), pa.string())))
        if (found < 0).any():
            batch.refuse(found < 0, column, self._unknown_relation(str(given[int(found.argmin())])))
        return found

    def _columns(
        self, source: Source, settings: TableSettings, weighed: bool
    ) -> tuple[tuple[str, str], str | None, str | None]:
        """Those of the ids, weight and relation, as in the graph's own list if it is alike."""
        reading, columns = self.reading, source.columns
        alike = source.named or (len(columns) > 2 and columns == list(reading.columns))
        weight = reading.weight if weighed and alike and reading.weight in columns else None
        usual_names = set(known_ends(columns) or ()) == set(reading.ends)
        settled = settings.src or settings.dst or usual_names
        if alike and not settled and reading.ends and set(reading.ends) <= set(columns):
            settings = replace(settings, src=reading.ends[0], dst=reading.ends[1])
        relation = None
        if reading.relation:
            usual = [reading.relation, "relation"] if alike else []
            relation = source.relation or next(filter(None, map(source.find, usual)), None)
        ends = end_columns(source, settings, list(filter(None, [weight, relation])))
        return ends, weight, relation

    def labels(self, nodes: Nodes, ntype: NodeType) -> Labels:
        rows = pa.array(nodes - ntype.start, mask=nodes < 0)
        names = self._names[ntype.name].take(rows) if ntype.name in self._names else None
        return Labels(self._ids[ntype.name].take(rows), names)

    def _unknown(self, ntype: NodeType) -> str:
        node = f"a {ntype.name} node" if self.schema.bipartite else "a node"
        example = listed(self._ids[ntype.name][:2].to_pylist())
        return f"is not {node} of {self.path}, whose ids look like {example}"

    def link_table(self, links: Links, ends: Sequence[NodeType], **more: Any) -> pa.Table:
        src, dst = map(self.labels, links[:2], ends)
        return link_table(src, dst, links.scores, **more)

    def vector_table(
        self, side: Side, among: Sequence[Side], nodes: Nodes, **vectors: np.ndarray
    ) -> pa.Table:
        """Vectors of one side's nodes, in columns that serve all the sides that it is `among`."""
        (ids, names), others = self.labels(nodes, side.ntype), [other.ntype.name for other in among]
        mixed = any(self._ids[other].type != ids.type for other in others)
        columns = {"id": ids.cast(pa.string()) if mixed else ids}
        columns |= {name: to_arrow(matrix) for name, matrix in vectors.items()}
        if side.name != "node":
            columns["side"] = pa.repeat(side.name, len(nodes))
        if any(other in self._names for other in others):
            columns["name"] = pa.nulls(len(nodes), pa.string()) if names is None else names
        return pa.table(columns)
