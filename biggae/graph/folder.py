"""A GRAPH folder, opened for reading. docs/formats.md describes what is in it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from biggae.config import EdgeSet
from biggae.errors import UserError
from biggae.files import PathLike, local_path, read_manifest, restore_folder
from biggae.graph.adjacency import (
    Adjacency,
    merge_repeats,
    write_adjacency,
    write_eids_by_etype,
    write_summed_weights,
)
from biggae.graph.balance import batch_shares, edge_weights
from biggae.graph.candidates import Candidates
from biggae.graph.degrees import EtypeDegrees
from biggae.graph.derived import Arrays, DerivedArrays
from biggae.graph.events import Events, write_events
from biggae.graph.features import FeatureFile, Features, Transform, write_features
from biggae.graph.held import after_all
from biggae.graph.ids import hash_ids, mix
from biggae.graph.mirrors import Mirrors
from biggae.graph.nodes import NODE_COLUMN
from biggae.graph.recency import Recency
from biggae.graph.schema import NodeType, Schema
from biggae.graph.transform import Column
from biggae.io.spill import RUN_LENGTH

FORMAT_VERSION = 5  # earlier ones lack some files and fields, and need no migration
MANIFEST = "graph.json"
WHOLE_WEIGHT = "whole_weight"  # of a training pair, with its rows from the held-out period


@dataclass(frozen=True)
class Reading:
    """How `prepare` read the user's files, so that later files like them need no flags."""

    columns: Sequence[str] = ()
    ends: Sequence[str] = ()
    ids: dict[str, str] = field(default_factory=dict)  # each node table's column
    weight: str | None = None
    min_weight: float | None = None
    mean_weight: float = 1
    relation: str | None = None
    types: Sequence[str | None] = (None, None)  # the columns of the ends' types
    time: str | None = None
    day_first: bool | None = None  # of its dates, if their year comes last
    within: dict[str, str] = field(default_factory=dict)  # each node table's column
    edge_types: Sequence[dict[str, Any]] = ()  # with node types, the fields above for each

    def of(self, edge_type: int) -> "Reading":
        return replace(self, **self.edge_types[edge_type]) if self.edge_types else self


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class Graph:
    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self.path = path
        self.manifest = manifest
        self.schema = schema = Schema.from_json(manifest)
        self.node_types, self.num_nodes = schema.node_types, schema.num_nodes
        # Released names.
        self.sides = self.node_types
        self.bipartite = schema.bipartite
        self.relations = schema.relations
        self.summary: dict[str, Any] = manifest["summary"]
        self.transform: Transform | None = manifest["transform"]
        self.reading = Reading(**manifest.get("reading", {}))
        self.derived = DerivedArrays(path / "derived")
        self.mirrors: Mirrors = manifest.get("mirrors", [])
        self.repeats: bool = self.summary.get("repeats", False)  # whether its edges are events
        self.recency = Recency()
        self._degrees: dict[str, EtypeDegrees] = {}

    @classmethod
    def open(cls, given: PathLike) -> Self:
        path = local_path(given)
        restore_folder(path)
        manifest = read_manifest(path / MANIFEST, "graph", FORMAT_VERSION)
        if manifest is None:
            if (path / MANIFEST).exists():
                raise UserError(
                    f"{path / MANIFEST} is damaged; restore it, or make the graph again with "
                    "`biggae prepare --overwrite`"
                )
            problem = f"has no readable {MANIFEST}" if path.exists() else "does not exist"
            raise UserError(f"{given} {problem}; make a GRAPH folder with `biggae prepare`")
        return cls(path, manifest)

    @property
    def hash(self) -> str:
        return self.manifest["hash"]

    def is_known_by(self, stored_hash: str) -> bool:
        """Before GRAPH 5 a hash left the times out."""
        return stored_hash in (self.hash, self.manifest.get("hash_without_times"))

    @cached_property
    def timed(self) -> bool:
        with self._parquet("train") as file:
            return "time" in file.schema_arrow.names

    def seen_with(self, recency: Recency) -> Self:
        """Its adjacencies then say what that makes of its times."""
        if recency and not self.timed:
            recency = replace(recency, decay=0.0, half_life=0.0)
        if recency == self.recency:
            return self
        seen = copy(self)
        seen.recency, seen._degrees = recency, {}
        return seen

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        with self._parquet(name) as file:
            return file.read(columns)

    def nodes(self, ntype: NodeType) -> pa.Table:
        """`id`, and perhaps `label` and `name`, in node order."""
        return self.table(f"nodes-{ntype.stem}")

    def columns(self, ntype: NodeType) -> pa.Table:
        """The user's node table in node order, but for its vectors."""
        stored = [self.nodes(ntype)]
        if (self.path / f"columns-{ntype.stem}.parquet").exists():
            stored.append(self.table(f"columns-{ntype.stem}"))
        features = (self.transform or {"sides": {}})["sides"].get(ntype.name, [])
        if names := [column["name"] for column in features if column["kind"] != "vector"]:
            rows = self.table(f"features-{ntype.stem}", [NODE_COLUMN, *names])
            places = np.full(len(ntype), -1)
            places[rows[NODE_COLUMN].to_numpy()] = np.arange(len(rows))
            stored.append(rows.select(names).take(pa.array(places, mask=places < 0)))
        columns = {name: table[name] for table in stored for name in table.column_names}
        return pa.table({self.reading.ids.get(ntype.name, "id"): columns["id"]} | columns)

    def ids(self, ntype: NodeType) -> pa.ChunkedArray:
        return self.table(f"nodes-{ntype.stem}", ["id"])["id"]

    def pairs(self, name: str) -> np.ndarray:
        """A split or its negatives as stored: a row for each of the schema's columns."""
        table = self.table(name)
        return np.stack([table[name].to_numpy() for name in self.schema.columns]).astype(np.int64)

    def edges(self, name: str) -> np.ndarray:
        """A split or its negatives: src, dst and etype."""
        return self.schema.loaded(self.pairs(name))

    def times(self, name: str) -> np.ndarray:
        """Of a split. Before GRAPH 5 an edge that the user gave may have none, and comes last."""
        times = self.table(name, ["time"])["time"].to_numpy()
        if not np.isnan(times).any():
            return times
        return np.nan_to_num(times, nan=after_all(self.times("train"), name))

    def candidates(self) -> np.ndarray:
        return self.table("candidates")["node"].to_numpy().astype(np.int64)

    @cached_property
    def groups(self) -> np.ndarray | None:
        """Of each node, with --within."""
        return self.table("groups")["group"].to_numpy() if self.summary.get("groups") else None

    def warm_candidates(self) -> Candidates:
        """Among the nodes that have a training edge."""
        warm = np.flatnonzero(self.adjacency("train").degrees)
        return Candidates(self.schema, warm, self.groups)

    @property
    def target_edges(self) -> int:
        """How many training edges are not context."""
        return self.summary.get("target_train_edges", self.summary["train_edges"])

    def batch_shares(self) -> np.ndarray:
        """With node types, of each edge type."""
        return batch_shares(self.schema, self._sizes)

    @property
    def _sizes(self) -> np.ndarray:
        return np.array([edge["edges"] for edge in self.summary["edge_types"]])

    @property
    def epoch_edges(self) -> int:
        """The targets' training edges, with as much context as the batches hold beside them."""
        if not self.schema.has_ntypes:
            return self.summary["train_edges"]
        return round(self.target_edges / self.batch_shares()[self.schema.targets].sum())

    def eids_by_etype(self, of_events: bool = False) -> Arrays:
        """Of the training edges, or the places of their events."""

        def build(folder: Path, _: Path) -> None:
            etypes = train.etypes
            assert etypes is not None
            if events := of_events and self.events("train"):
                write_eids_by_etype(folder, etypes[events.eids], events.weights, train.num_etypes)
            else:
                write_eids_by_etype(folder, etypes, train.weights, train.num_etypes)

        train = self.adjacency("train")
        name = f"{'places' if of_events else 'eids'}-{self.distinct('train')}"
        return self.derived.get(name, build)

    def summed_weights(self) -> np.ndarray | None:
        """Of the training edges, if some edge types weigh less than others."""

        def build(folder: Path, _: Path) -> None:
            write_summed_weights(folder, self.adjacency("train"))

        if not self.schema.has_ntypes or not np.ptp(edge_weights(self.schema, self._sizes)):
            return None
        return self.derived.get(f"sums-{self.distinct('train')}", build)["sums"]

    def non_edge_keys(self, edges: EdgeSet) -> np.ndarray:
        """Of --non-edges. Training leaves out any that held-out edges are judged against."""
        keys = self.schema.pack(self.pairs("non_edges"))
        for split in ("val", "test") if edges == "train" else ():
            keys = keys[~np.isin(keys, self.schema.pack(self.pairs(f"{split}_negatives")))]
        return keys

    def non_edges(self, edges: EdgeSet) -> Adjacency | None:
        def build(folder: Path, scratch: Path) -> None:
            stored = schema.unpack(self.non_edge_keys(edges))
            write_adjacency(
                folder, scratch, schema, [dict(zip(schema.columns, stored, strict=True))]
            )

        schema = self.schema
        if not self.summary.get("non_edges"):
            return None
        found = Adjacency.from_arrays(self.derived.get(f"non-edges-{edges}", build), schema)
        return found if len(found.indices) else None

    def distinct(self, edges: EdgeSet) -> EdgeSet:
        """With nothing held out, all edges are the training edges."""
        return "train" if self.summary["train_edges"] == self.summary["edges"] else edges

    def adjacency(self, edges: EdgeSet) -> Adjacency:
        def build(folder: Path, scratch: Path) -> None:
            chunks = self.edge_chunks(edges)
            chunks = merge_repeats(self.schema, chunks, scratch) if self.repeats else chunks
            write_adjacency(folder, scratch, self.schema, map(self._balanced, chunks))

        def weigh(folder: Path, _: Path) -> None:
            self.recency.write(folder, self.schema, found, self.events(edges))

        edges = self.distinct(edges)
        found = Adjacency.from_arrays(self.derived.get(f"adjacency-{edges}", build), self.schema)
        if not self.recency:
            return found
        name = f"recency-{edges}-{digest(asdict(self.recency))[:12]}"
        return replace(found, **self.derived.get(name, weigh))

    def events(self, edges: EdgeSet) -> Events:
        def build(folder: Path, scratch: Path) -> None:
            adjacency = self.seen_with(Recency()).adjacency(edges)
            chunks = (
                self._balanced(c) | {"time": self.order_of(c)} for c in self.edge_chunks(edges)
            )
            write_events(folder, scratch, self.schema, adjacency, chunks)

        return Events(**self.derived.get(f"events-{self.distinct(edges)}", build))

    def not_offered(self, edges: EdgeSet) -> Adjacency:
        """The edges that are no answer, for being known."""
        if not self.repeats:
            return self.adjacency(edges)
        return Adjacency.of(self.num_nodes, *np.empty((2, 0), np.int64))

    def _balanced(self, chunk: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """With node types, each edge type's weights have a scale of their own."""
        weighted = np.array([bool(one["weight"]) for one in self.reading.edge_types])
        means = np.array([one["mean_weight"] for one in self.reading.edge_types])
        if not weighted.any() and len(set(means)) <= 1:
            return chunk
        weights = np.where(weighted[chunk["relation"]], chunk.get("weight", 1), 1)
        return chunk | {"weight": weights / means[chunk["relation"]]}

    def etype_degrees(self, edges: EdgeSet) -> EtypeDegrees:
        def build(folder: Path, _: Path) -> None:
            for name, array in EtypeDegrees.of(self.schema, adjacency).arrays.items():
                np.save(folder / f"{name}.npy", array)

        name, adjacency = f"degrees-{self.distinct(edges)}", self.adjacency(edges)
        if name not in self._degrees:
            arrays = self.derived.get(name, build)
            self._degrees[name] = EtypeDegrees(self.schema, adjacency, arrays)
        return self._degrees[name]

    @property
    def relation_hashes(self) -> np.ndarray:
        return hash_ids(pa.chunked_array([list(map(str, self.schema.relations))], pa.string()))

    def features(self, transform: Transform) -> Features:
        """The feature matrix under this graph's own transform, or that of another's run."""
        files = []
        for ntype in self.node_types:
            if columns := [Column(**c) for c in transform["sides"].get(ntype.name, [])]:
                path = self.path / f"features-{ntype.stem}.parquet"
                centring = transform.get("centring", {}).get(ntype.name)
                files.append(FeatureFile(path, ntype.start, columns, centring))
        arrays = self.derived.get(
            f"features-{digest(transform)[:12]}",
            lambda folder, _: write_features(folder, self.num_nodes, files, transform["sparse"]),
        )
        if not transform["sparse"]:
            return arrays["matrix"]
        from scipy.sparse import csr_array

        shape = self.num_nodes, sum(file.width for file in files)
        return csr_array((arrays["values"], arrays["indices"], arrays["indptr"]), shape)

    def _parquet(self, name: str) -> AbstractContextManager[pq.ParquetFile]:
        mend = "make the graph again with `biggae prepare --overwrite`"
        return checked_parquet(self.path / f"{name}.parquet", mend)

    def edge_chunks(self, edges: EdgeSet) -> Iterator[dict[str, np.ndarray]]:
        """As stored, with any weights and times. With --repeats a pair may come several times."""
        with self._parquet("train") as file:
            whole = edges == "all" and WHOLE_WEIGHT in file.schema_arrow.names
            stored = {name: name for name in self._columns}
            stored |= {"weight": WHOLE_WEIGHT} if whole else {}
            for batch in file.iter_batches(RUN_LENGTH, columns=list(stored.values())):
                yield {name: batch[column].to_numpy() for name, column in stored.items()}
        if edges == "all":
            withheld = ["withheld"] * bool(self.summary.get("withheld_edges"))
            yield self.held_chunk("val", "test", *withheld)

    def held_chunk(self, *splits: str) -> dict[str, np.ndarray]:
        """A user's own splits are stored as given, so they may repeat edges or hold loops."""
        held = pa.concat_tables([self.table(name).select(self._columns) for name in splits])
        chunk = {name: held[name].to_numpy() for name in self._columns}
        if self.timed:
            chunk["time"] = np.concatenate(list(map(self.times, splits)))
        ends = [chunk[name] for name in self.schema.columns]
        keys, kept = self.schema.pack(ends), np.unique(self.names_of(chunk), return_index=True)[1]
        kept = kept[self.schema.are_edges(ends)[kept]]
        pairs = dict(zip(self.schema.columns, self.schema.unpack(keys[kept]), strict=True))
        return {name: column[kept] for name, column in chunk.items()} | pairs

    def names_of(self, chunk: dict[str, np.ndarray]) -> np.ndarray:
        """What tells its edges apart: their pairs, and with --repeats their times."""
        keys = self.schema.pack([chunk[name] for name in self.schema.columns])
        return np.rec.fromarrays([keys, chunk["time"]]) if self.repeats else keys

    def order_of(self, chunk: dict[str, np.ndarray]) -> np.ndarray:
        """Its times. Without any, a run that trains in their order gets a random one."""
        if self.timed:
            return chunk["time"]
        return (mix(self.names_of(chunk).view(np.uint64)) >> np.uint64(11)).astype(np.float64)

    @property
    def _columns(self) -> list[str]:
        return self.schema.columns + ["weight"] * self.summary["weighted"] + ["time"] * self.timed


@contextmanager
def checked_parquet(path: Path, mend: str) -> Iterator[pq.ParquetFile]:
    """A stored table whose pages are verified as they are read. A damaged name is a KeyError."""
    try:
        with pq.ParquetFile(path, pre_buffer=False, page_checksum_verification=True) as file:
            yield file
    except PermissionError:
        raise
    except (OSError, KeyError, pa.ArrowException):
        raise UserError(f"{path} is missing or damaged; {mend}") from None
