"""Between node numbers and the ids and names that users know."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.console import listed, log, nearest
from biggae.errors import UserError
from biggae.graph import Graph, Nodes, NodeType, Reading, Schema
from biggae.graph.ids import find_ids, find_sorted
from biggae.io.id_lists import read_ids
from biggae.io.source import is_text
from biggae.io.spelling import look_alikes
from biggae.io.vectors import to_arrow
from biggae.serving.links import Links


class Labels(NamedTuple):
    ids: pa.Array
    names: pa.Array | None
    types: pa.Array | None = None  # if the graph has node types

    def at(self, rows: np.ndarray) -> "Labels":
        return Labels(*(None if column is None else column.take(rows) for column in self))


def link_table(src: Labels, dst: Labels, scores: np.ndarray, **more: Any) -> pa.Table:
    """src, dst, score, the further columns, and names and types if the graph has them."""
    optional = {"src_name": src.names, "dst_name": dst.names}
    optional |= {"src_type": src.types, "dst_type": dst.types}
    columns = {"src": src.ids, "dst": dst.ids, "score": scores} | more
    return pa.table(columns | _present(optional))


def _present(columns: dict[str, pa.Array | None]) -> dict[str, pa.Array]:
    return {name: column for name, column in columns.items() if column is not None}


class Side(NamedTuple):
    """The nodes at one end of an edge type, as --side names them."""

    name: str  # "src" or "dst", or "node" where the two ends are alike or need no telling apart
    ntype: NodeType
    etype: int | None  # that leaves them. None for the vectors that all relations start from


Found = tuple[Side, np.ndarray]  # and the nodes of some ids there, or -1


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

    def sides(self, relation: Any, side: str | None = None, ntype: Any = None) -> list[Side]:
        """Those that --relation, --side and --type choose. None of them need be given."""
        schema = self.schema
        if relation is not None or (side and schema.sole_target is not None):
            return self.chosen(self.ends(self.relation(relation)), side, ntype)
        if side and not (schema.symmetric or schema.bipartite):
            raise UserError(
                "--side needs --relation here: each relation has its own src and dst vectors"
            )
        return self.chosen(self._usual_sides(), side, ntype)

    def _usual_sides(self) -> list[Side]:
        """With a sole target, their inner product is its score."""
        schema, sole = self.schema, self.schema.sole_target
        if sole is None or (schema.has_ntypes and schema.edge_types[sole].directed):
            return self.by_type()
        if not schema.has_ntypes:
            return self.ends(sole)
        src, dst = self.ends(sole)[0], self.ends(sole)[-1]
        return [Side("node", t, (src if t == src.ntype else dst).etype) for t in schema.node_types]

    def by_type(self) -> list[Side]:
        schema = self.schema
        return [Side("node" if schema.has_ntypes else t.name, t, None) for t in schema.node_types]

    def ends(self, edge_type: int) -> list[Side]:
        schema = self.schema
        names = ["node"] if schema.edge_types[edge_type].symmetric else ["src", "dst"]
        etypes = (schema.etype(edge_type, end) for end in (0, 1))
        return [Side(n, schema.ends(e)[0], e) for n, e in zip(names, etypes, strict=False)]

    def chosen(self, sides: list[Side], side: str | None, ntype: Any) -> list[Side]:
        """By --side and --type."""
        if side and side not in [one.name for one in sides if one.name != "node"]:
            raise UserError(
                "--side takes src or dst, and needs edges that run one way: a graph prepared with "
                "--bipartite or --directed, or a relation between two node types"
            )
        sides = [one for one in sides if side in (None, one.name)]
        if ntype is None:
            return sides
        if not self.schema.has_ntypes:
            raise UserError(f"--type needs a graph with node types, and {self.path} has none")
        names = list(dict.fromkeys(one.ntype.name for one in sides))
        if str(ntype) not in names:
            options = listed(nearest(str(ntype), names) or names)
            if str(ntype) in self.tables:
                raise UserError(
                    f"--type {ntype!r} is not at that relation's {side or 'ends'}; choose from "
                    f"{options}, or give another --relation"
                )
            raise UserError(f"--type {ntype!r:.200} is no node type; choose from {options}")
        return [one for one in sides if one.ntype.name == str(ntype)]

    def relation(self, name: Any) -> int:
        """The number of --relation, which a graph needs if it has several targets."""
        names, targets = list(map(str, self.relations)), self.schema.targets
        if name is None and targets[1:]:
            raise UserError(
                f"{self.path} has {len(targets):,} relations; give --relation one of "
                f"{listed(map(names.__getitem__, targets), 12 if self.schema.has_ntypes else 5)}"
            )
        if name is not None and not names:
            raise UserError(
                f"--relation needs a graph prepared with --relation, and {self.path} is not"
            )
        if name is not None and str(name) not in names:
            near = nearest(str(name), names, cutoff=0.4)
            raise UserError(
                f"--relation {name!r:.200} is no relation of {self.path}; "
                f"{'the nearest' if near else 'some'} are {', '.join(map(repr, near or names[:5]))}"
            )
        return targets[0] if name is None else names.index(str(name))

    def find(self, wanted: pa.Array, ntype: NodeType) -> np.ndarray:
        """Node numbers, by id or else by name, or -1. With node types `drug:7` is an id too."""
        found, names = find_sorted(wanted, self._ids[ntype.name]), self._names.get(ntype.name)
        if names is not None and (unknown := found < 0).any():
            asked = wanted.filter(unknown).cast(pa.string())
            counts = names.filter(pc.is_in(names, asked)).value_counts()
            if shared := [entry["values"] for entry in counts.to_pylist() if entry["counts"] > 1]:
                ids = self._ids[ntype.name].filter(pc.equal(names, shared[0]))
                raise UserError(
                    f"several nodes have the name {listed(shared)}; give the id, such as "
                    f"{listed(ids[:5].to_pylist())}"
                )
            found[unknown] = find_ids(asked, names)
        found = np.where(found < 0, -1, found + ntype.start)
        if self.schema.has_ntypes and is_text(wanted.type) and (found < 0).any():
            prefix = f"{ntype.name}:"
            if (typed := (found < 0) & pc.starts_with(wanted, prefix).to_numpy(False)).any():
                bare = pc.utf8_slice_codeunits(wanted.filter(typed), len(prefix))
                found[typed] = self.find(bare, ntype)
        return found

    def locate(self, wanted: pa.Array, sides: list[Side], guess: bool) -> Found:
        """The side that has these ids, and their nodes. Others are tried if the first has none.

        Unless it may `guess`, an integer is never taken for a dst id: an unknown user is no item.
        """
        ntypes = dict.fromkeys(side.ntype for side in sides)
        tried = [next(side for side in sides if side.ntype == ntype) for ntype in ntypes]
        choose = self._of_their_type if self.schema.has_ntypes else self._on_their_side
        return choose(wanted, tried, guess)

    def require(
        self, wanted: pa.Array, sides: list[Side], place: str = "", guess: bool = True
    ) -> Found:
        """`locate`, of ids that must all be known."""
        ntypes = list(dict.fromkeys(side.ntype for side in sides))
        chosen, nodes = self.locate(wanted, sides, guess)
        if len(unknown := wanted.filter(nodes < 0)):
            problem = self.unknown(unknown[0], ntypes if (nodes < 0).all() else [chosen.ntype])
            if self.schema.bipartite and ntypes[1:] and chosen.name == "src":
                problem += "; for the other side, give --side dst"
            raise UserError(f"{place}{listed(unknown.to_pylist())} {problem}")
        return chosen, nodes

    def _on_their_side(self, wanted: pa.Array, sides: list[Side], guess: bool) -> Found:
        first, nodes = sides[0], self.find(wanted, sides[0].ntype)
        if sides[1:] and (nodes < 0).all():
            others = self.find(wanted, sides[1].ntype)
            if (others >= 0).any() and self._may_turn(wanted, first, sides[1], guess):
                return sides[1], others
        return first, nodes

    def _of_their_type(self, wanted: pa.Array, sides: list[Side], guess: bool) -> Found:
        first, found = sides[0], {side: self.find(wanted, side.ntype) for side in sides}
        whole = [side for side in sides if len(wanted) and (found[side] >= 0).all()]
        names = listed(side.ntype.name for side in whole)
        if whole[1:] and first.name == "node":
            some = listed(wanted[:3].to_pylist())
            raise UserError(f"{some} could be of the types {names}; give --type")
        if whole[1:] and guess:
            log.info(f"these ids are of both {names}; it answers for the first unless --type says")
        best = max(sides, key=lambda side: (found[side] >= 0).sum())
        if (
            best != first
            and first.name != "node"
            and not self._may_turn(wanted, first, best, guess)
        ):
            best = first
        return best, found[best]

    def _may_turn(self, wanted: pa.Array, first: Side, other: Side, guess: bool) -> bool:
        integers = not any(is_text(self.id_type(side.ntype)) for side in (first, other))
        numbered = integers and (find_sorted(wanted, self._ids[other.ntype.name]) >= 0).any()
        if numbered and guess:
            log.warning(
                f"no {first.ntype.name} node has the id {wanted[0]}; answering for the "
                f"{other.ntype.name} side"
            )
        return guess or not numbered

    def unknown(self, asked: pa.Scalar, ntypes: Sequence[NodeType]) -> str:
        """What to say of an id or a name that these types lack."""
        shown = ntypes if self.schema.has_ntypes else ntypes[:1]
        names = " or ".join(ntype.name for ntype in shown[:5])
        node = f"a {names} node" if self.schema.node_types[1:] else "a node"
        texts = [own[t.name] for t in ntypes for own in (self._names, self._ids) if t.name in own]
        if near := look_alikes(str(asked), [text for text in texts if is_text(text.type)]):
            return f"is not {node} of {self.path}; the nearest are {listed(near)}"
        example = listed(self._ids[ntypes[0].name][:2].to_pylist())
        return f"is not {node} of {self.path}, whose ids look like {example}"

    def read_ids(self, given: Any, encoding: str, ntype: NodeType) -> pa.Array:
        """A list of ids, whose header may be the name that they had in the user's files."""
        ids, ends = self.reading.ids, self.reading.of(self.schema.targets[0]).ends
        names = [ids.get(ntype.name, "id"), *ids.values(), *ends]
        return read_ids(given, encoding, [name for name in names if not name.isdecimal()])

    def id_type(self, ntype: NodeType) -> pa.DataType:
        return self._ids[ntype.name].type

    def labels(self, nodes: Nodes, *among: NodeType) -> Labels:
        """Of nodes of these types, in columns that serve them all. -1 gets nulls."""
        among = tuple(dict.fromkeys(among))
        mixed = len(set(map(self.id_type, among))) > 1
        held = [ntype.holds(nodes) for ntype in among]
        places = np.zeros(len(nodes), np.int64)
        places[np.hstack([np.flatnonzero(own) for own in held])] = np.arange(np.sum(held))

        def column(tables: dict[str, pa.Array], as_text: bool) -> pa.Array:
            parts = [
                tables[t.name].take(nodes[own] - t.start)
                if t.name in tables
                else pa.nulls(own.sum())
                for t, own in zip(among, held, strict=True)
            ]
            joined = pa.concat_arrays([one.cast(pa.string()) if as_text else one for one in parts])
            return joined if held[0].all() else joined.take(pa.array(places, mask=nodes < 0))

        named = any(ntype.name in self._names for ntype in among)
        types = None
        if self.schema.has_ntypes:
            types = pa.array([ntype.name for ntype in among]).take(np.argmax(held, axis=0))
        return Labels(column(self._ids, mixed), column(self._names, True) if named else None, types)

    def link_table(self, links: Links, ends: Sequence[NodeType], **more: Any) -> pa.Table:
        src, dst = map(self.labels, links[:2], ends)
        return link_table(src, dst, links.scores, **more)

    def vector_table(
        self, side: Side, among: Sequence[Side], nodes: Nodes, **vectors: np.ndarray
    ) -> pa.Table:
        """Vectors of one side's nodes, in columns that serve all the sides that it is `among`."""
        ids, names, types = self.labels(nodes, side.ntype, *(other.ntype for other in among))
        columns = {"id": ids} | {name: to_arrow(matrix) for name, matrix in vectors.items()}
        sided = None if side.name == "node" else pa.repeat(side.name, len(nodes))
        optional = {"side": sided, "type": types, "name": names}
        return pa.table(columns | _present(optional))
