"""A GRAPH folder, opened for reading. docs/formats.md describes what is in it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from biggae.config import EdgeSet
from biggae.errors import UserError
from biggae.files import PathLike, local_path, read_manifest, restore_folder
from biggae.graph.adjacency import Adjacency, write_adjacency
from biggae.graph.derived import DerivedArrays
from biggae.graph.features import FeatureFile, Features, write_features
from biggae.graph.ids import hash_ids
from biggae.graph.nodes import NODE_COLUMN
from biggae.graph.roles import Roles, write_roles
from biggae.graph.split import sorted_set
from biggae.graph.transform import Column
from biggae.graph.types import EdgeTypes
from biggae.io.spill import RUN_LENGTH

FORMAT_VERSION = 3  # earlier ones lack some files and fields, and need no migration
MANIFEST = "graph.json"
WHOLE_WEIGHT = "whole_weight"  # of a training pair, with its rows from the held-out period

Transform = dict[str, Any]  # {"sparse": bool, "sides": {side: [Column as a dict]}}


@dataclass(frozen=True)
class Side:
    """A kind of node. Its nodes are numbered `start` to `stop - 1`."""

    name: str  # "node", or "src" and "dst"
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


def sides_of(counts: dict[str, int]) -> list[Side]:
    stops = np.cumsum(list(counts.values())).tolist()
    return [Side(name, stop - counts[name], stop) for name, stop in zip(counts, stops, strict=True)]


def types_of(manifest: dict[str, Any]) -> EdgeTypes:
    """Of a GRAPH, a RUN or a MODEL."""
    sizes, relations = manifest["sides"].values(), len(manifest.get("relations", []))
    return EdgeTypes(sum(sizes), relations, manifest.get("directed", False), len(sizes) == 2)


def chosen_sides(sides: list[Side], side: str | None) -> list[Side]:
    if side is None:
        return sides
    if len(sides) == 1 or side not in ("src", "dst"):
        raise UserError(
            "--side takes src or dst, and needs a graph prepared with --bipartite or --directed"
        )
    return [sides[side == "dst"]]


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


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class Graph:
    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self.path = path
        self.manifest = manifest
        self.sides = sides_of(manifest["sides"])
        self.num_nodes = self.sides[-1].stop
        self.bipartite = len(self.sides) == 2
        self.summary: dict[str, Any] = manifest["summary"]
        self.transform: Transform | None = manifest["transform"]
        self.reading = Reading(**manifest.get("reading", {}))
        self.derived = DerivedArrays(path / "derived")
        self.relations: list[Any] = manifest.get("relations", [])  # their names, in order
        self.types = types_of(manifest)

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

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        with self._parquet(name) as file:
            return file.read(columns)

    def nodes(self, side: Side) -> pa.Table:
        """`id`, and perhaps `label` and `name`, in node order."""
        return self.table(f"nodes-{side.name}")

    def columns(self, side: Side) -> pa.Table:
        """The user's node table in node order, but for its vectors."""
        stored = [self.nodes(side)]
        if (self.path / f"columns-{side.name}.parquet").exists():
            stored.append(self.table(f"columns-{side.name}"))
        features = (self.transform or {"sides": {}})["sides"].get(side.name, [])
        if names := [column["name"] for column in features if column["kind"] != "vector"]:
            rows = self.table(f"features-{side.name}", [NODE_COLUMN, *names])
            places = np.full(len(side), -1)
            places[rows[NODE_COLUMN].to_numpy()] = np.arange(len(rows))
            stored.append(rows.select(names).take(pa.array(places, mask=places < 0)))
        columns = {name: table[name] for table in stored for name in table.column_names}
        return pa.table({self.reading.ids.get(side.name, "id"): columns["id"]} | columns)

    def ids(self, side: Side) -> pa.ChunkedArray:
        return self.table(f"nodes-{side.name}", ["id"])["id"]

    def pairs(self, name: str) -> np.ndarray:
        """The 2 × n nodes of a split or its negatives. With types, a third row has relations."""
        table = self.table(name)
        return np.stack([table[name].to_numpy() for name in self.types.columns]).astype(np.int64)

    def candidates(self) -> np.ndarray:
        return self.table("candidates")["node"].to_numpy().astype(np.int64)

    def distinct(self, edges: EdgeSet) -> EdgeSet:
        """With nothing held out, all edges are the training edges."""
        return "train" if self.summary["train_edges"] == self.summary["edges"] else edges

    def adjacency(self, edges: EdgeSet) -> Adjacency:
        def build(folder: Path, scratch: Path) -> None:
            write_adjacency(folder, scratch, self.num_nodes, self.edge_chunks(edges), self.types)

        edges = self.distinct(edges)
        return Adjacency(**self.derived.get(f"adjacency-{edges}", build), types=self.types)

    def roles(self, edges: EdgeSet) -> Roles:
        name, adjacency = f"roles-{self.distinct(edges)}", self.adjacency(edges)
        arrays = self.derived.get(name, lambda folder, _: write_roles(folder, adjacency))
        return Roles(**arrays, types=self.types)

    @property
    def relation_hashes(self) -> np.ndarray:
        return hash_ids(pa.chunked_array([list(map(str, self.relations))], pa.string()))

    def features(self, transform: Transform) -> Features:
        """The feature matrix under this graph's own transform, or that of another's run."""
        files = [
            FeatureFile(
                self.path / f"features-{side.name}.parquet",
                side.start,
                [Column(**column) for column in transform["sides"][side.name]],
            )
            for side in self.sides
            if side.name in transform["sides"]
        ]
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
        weighted, types = self.summary["weighted"], self.types
        columns = types.columns + ["weight"] * weighted
        with self._parquet("train") as file:
            whole = edges == "all" and WHOLE_WEIGHT in file.schema_arrow.names
            stored = [*types.columns, WHOLE_WEIGHT] if whole else columns
            for batch in file.iter_batches(RUN_LENGTH, columns=stored):
                yield dict(zip(columns, (batch[name].to_numpy() for name in stored), strict=True))
        if edges == "all":
            held = pa.concat_tables([self.table(name).select(columns) for name in ("val", "test")])
            # A user's own splits are stored as given, so they may repeat pairs or hold loops.
            ends = [held[name].to_numpy() for name in types.columns]
            given = types.pack(ends)
            keys = sorted_set(given[types.are_edges(ends)])
            chunk = dict(zip(types.columns, types.unpack(keys), strict=True))
            if weighted:
                order = np.argsort(given)
                chunk["weight"] = held["weight"].to_numpy()[order[given[order].searchsorted(keys)]]
            yield chunk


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
