"""What `embed` writes: one file, or under torchrun a folder with a part from each rank."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from biggae.config import EmbedSettings, ModelSettings
from biggae.console import log, progress
from biggae.errors import UserError
from biggae.files import PathLike, local_path
from biggae.graph import Graph
from biggae.io.spill import chunks
from biggae.io.vector_files import write_vectors
from biggae.kernels import CHUNK_ROWS
from biggae.runs.embedding import Embeddings, device_for
from biggae.runs.folder import Run
from biggae.serving.directory import Directory, Side
from biggae.serving.export import is_exported, open_model
from biggae.training.ranks import Ranks
from biggae.training.table import Table

WROTE = "{rows:,} embeddings of width {dim}"
PASSES_TO_EMBED = 2  # with the writing, as a `Deadline` counts work


@dataclass
class _Vectors:
    directory: Directory
    sides: list[Side]
    dim: int
    chunks: list[slice]
    columns: Mapping[str, Callable[[Side, slice], Tensor]]
    space: str | None

    def tables(self, ranks: Ranks) -> Iterator[pa.Table]:
        """This rank's part of the output's rows."""
        sides, table = self.sides, self.directory.vector_table
        work = [(s, c) for s in sides for c in self.chunks if c.start < s.ntype.stop]
        work = [(side, chunk) for side, chunk in work if side.ntype.start < chunk.stop]
        work, none = work[ranks.share(len(work))], np.empty((0, self.dim), np.float32)
        yield table(sides[0], sides, np.arange(0), **dict.fromkeys(self.columns, none))
        with progress("embed", sum(chunk.stop - chunk.start for _, chunk in work), "nodes") as bar:
            for side, chunk in work:
                kept = side.ntype.holds(nodes := np.arange(chunk.start, chunk.stop))
                rows = slice(kept.argmax(), kept.argmax() + kept.sum())
                vectors = {name: of(side, chunk).numpy()[rows] for name, of in self.columns.items()}
                yield table(side, sides, nodes[rows], **vectors)
                bar.update(len(nodes))


def write_embeddings(
    given: PathLike, settings: EmbedSettings, path: Path, ranks: Ranks | None = None
) -> dict[str, Any]:
    ranks = ranks or Ranks()
    with ExitStack() as stack:
        exported = is_exported(local_path(given))
        given_to = given, settings, ranks
        found = _of_model(*given_to) if exported else _of_run(*given_to, stack)
        if no_relation := found.sides[0].etype is None:
            log.info("these vectors are of no one relation; --relation gives those that score it")
        notes = {"metric": "cosine" if no_relation else "inner_product", "edges": settings.edges}
        notes |= {"space": found.space} if found.space else {}
        shape = sum(len(side.ntype) for side in found.sides), found.dim
        write_vectors(path, found.tables(ranks), shape, notes)
    return {"rows": shape[0], "dim": shape[1]}


def check_embedding(settings: EmbedSettings, directory: Directory, model: str) -> list[Side]:
    """The sides to write."""
    if settings.sigma and model != "vgae":
        raise UserError("--sigma needs a variational model; train with --model vgae")
    sides = directory.sides(settings.relation, settings.side, settings.type)
    if (
        settings.sigma
        and directory.schema.has_ntypes
        and sides[0].name == "node"
        and not settings.relation
    ):
        return [side._replace(etype=None) for side in sides]
    if settings.sigma and directory.schema.has_etypes and sides[0].etype is not None:
        raise UserError(
            "--sigma is of a node's one vector, so it takes no --directed and no --relation"
        )
    return sides


def _of_run(given: PathLike, settings: EmbedSettings, ranks: Ranks, stack: ExitStack) -> _Vectors:
    run, shared = Run.open(given, settings.encoder), None
    ranks.check_same("run", [run.manifest, run.progress.kept_step])
    other = None if settings.graph is None else Graph.open(settings.graph)
    graph = other or run.graph
    sides = check_embedding(settings, directory := Directory.of(graph), run.preset.model)
    device = device_for(settings.device, run, graph)
    name = run.answering(settings.edges)
    if ranks.world > 1 and not other and run.checkpoints.is_sharded(run.file_of(name)):
        weights = run.weights(name, ranks.shard(graph.num_nodes))
        table = Table.of(weights["table"].to(device), graph.num_nodes, ranks)
        stack.enter_context(table.shared())
        shared = weights, table.product
    layers = Embeddings(run, settings.edges, other, device=device, shared=shared)
    twice = len({side.ntype for side in sides}) < len(sides) > ranks.world
    encoded = layers.matrix().__getitem__ if twice else layers.embeddings

    def vectors(side: Side, chunk: slice) -> Tensor:
        nodes = np.arange(chunk.start, chunk.stop)
        return layers.scorer(encoded(chunk), nodes).vectors(nodes - chunk.start, side.etype)

    columns: dict[str, Callable[[Side, slice], Tensor]] = {"embedding": vectors}
    if settings.sigma:
        columns["sigma"] = lambda _, chunk: layers.sigmas(chunk)
    dim = vectors(sides[0], slice(0, 1)).shape[1]
    return _Vectors(directory, sides, dim, layers.chunks, columns, run.space)


def _of_model(given: PathLike, settings: EmbedSettings, ranks: Ranks) -> _Vectors:
    if settings.graph or settings.sigma:
        raise UserError(f"{given} holds no encoder; --graph and --sigma need the RUN")
    model = open_model(given, ModelSettings(edges=settings.edges, device="cpu"))
    ranks.check_same("run", model.z[0].tolist())

    def vectors(side: Side, chunk: slice) -> Tensor:
        return model.scorer.first_stage.vectors(np.arange(chunk.start, chunk.stop), side.etype)

    sides = model.directory.sides(settings.relation, settings.side, settings.type)
    parts = list(chunks(len(model.z), CHUNK_ROWS))
    dim = vectors(sides[0], slice(0, 1)).shape[1]
    return _Vectors(model.directory, sides, dim, parts, {"embedding": vectors}, model.space)
