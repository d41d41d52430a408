"""What `embed` writes: one file, or under torchrun a folder with a part from each rank."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from biggae.config import EmbedSettings, ModelSettings
from biggae.console import progress, say
from biggae.errors import UserError
from biggae.files import PathLike, entries, local_path, new_folder, restore_folder
from biggae.graph.folder import Graph, Side, chosen_sides
from biggae.io.outputs import EMBEDDINGS, kind_of, write_tables
from biggae.io.spill import chunks
from biggae.ops.propagation import SPAN_ROWS
from biggae.runs.embedding import Embeddings, device_for
from biggae.runs.folder import Run
from biggae.serving.export import is_exported, open_model
from biggae.serving.naming import Directory
from biggae.serving.typed import TypedModel
from biggae.training.ranks import Ranks, join_ranks
from biggae.training.table import Table

WROTE = "{rows:,} embeddings of width {dim}"


@dataclass
class _Vectors:
    directory: Directory
    dim: int
    spans: list[slice]
    columns: Mapping[str, Callable[[slice], Tensor]]
    metric: str = "inner_product"

    def tables(self, sides: list[Side], part: int, parts: int) -> Iterator[pa.Table]:
        """One of several equal parts of the output's rows."""
        spans = self.spans[len(self.spans) * part // parts : len(self.spans) * (part + 1) // parts]
        none = dict.fromkeys(self.columns, np.empty((0, self.dim), np.float32))
        yield self.directory.vector_table(sides[0], sides, np.arange(0), **none)  # it may be all
        with progress("embed", sum(span.stop - span.start for span in spans), "nodes") as bar:
            for span in spans:
                nodes = np.arange(span.start, span.stop)
                own = {side: slice(*nodes.searchsorted([side.start, side.stop])) for side in sides}
                if wanted := {side: rows for side, rows in own.items() if len(nodes[rows])}:
                    found = {name: rows_of(span).numpy() for name, rows_of in self.columns.items()}
                for side, rows in wanted.items():
                    vectors = {name: matrix[rows] for name, matrix in found.items()}
                    yield self.directory.vector_table(side, sides, nodes[rows], **vectors)
                bar.update(len(nodes))


def write_embeddings(given: PathLike, settings: EmbedSettings, output: Path) -> dict[str, Any]:
    return _write(given, settings, output, Ranks())


def write_parts(given: PathLike, output: Path, settings: EmbedSettings) -> dict[str, Any]:
    with join_ranks("cpu") as ranks, ExitStack() as stack:
        folder = None
        if ranks.leads:
            folder = stack.enter_context(new_folder(_claim_folder(output), _is_part))
        path = Path(ranks.exchange(str(folder))[0]) / f"part-{ranks.rank:05}.parquet"
        if not path.parent.is_dir():
            raise UserError(f"rank {ranks.rank} cannot see {output}; write to shared storage")
        summary = _write(given, settings, path, ranks)
        ranks.exchange(None)  # all parts are whole before the folder gets its name
    say(f"wrote {WROTE.format(**summary)} to {output}")
    return {"output": str(output)} | summary


def _write(given: PathLike, settings: EmbedSettings, path: Path, ranks: Ranks) -> dict[str, Any]:
    with ExitStack() as stack:
        exported = is_exported(local_path(given))
        vectors = (
            _of_model(given, settings, ranks)
            if exported
            else _of_run(given, settings, ranks, stack)
        )
        sides = chosen_sides(vectors.directory.sides, settings.side)
        notes = {"metric": vectors.metric, "edges": settings.edges}
        write_tables(path, EMBEDDINGS, vectors.tables(sides, ranks.rank, ranks.world), notes)
    return {"rows": sum(map(len, sides)), "dim": vectors.dim}


def check_embedding(settings: EmbedSettings, directory: Directory, model: str) -> None:
    if settings.sigma and model != "vgae":
        raise UserError("--sigma needs a variational model; train with --model vgae")
    whole = directory.is_whole(settings.relation, settings.side)
    if settings.sigma and (directory.directed or directory.relations) and not whole:
        raise UserError(
            "--sigma is of a node's one vector, so it takes no --directed and no --relation"
        )
    if not directory.directed:
        chosen_sides(directory.sides, settings.side)


def _of_run(given: PathLike, settings: EmbedSettings, ranks: Ranks, stack: ExitStack) -> _Vectors:
    run, shared = Run.open(given, settings.encoder), None
    ranks.check_same("run", [run.manifest, run.progress.kept_step])
    other = None if settings.graph is None else Graph.open(settings.graph)
    graph = other or run.graph
    check_embedding(settings, directory := Directory.of(graph), run.plan.model)
    whole = directory.is_whole(settings.relation, settings.side)
    relation = 0 if whole else directory.relation(settings.relation)
    device = device_for(settings.device, run, graph)
    if ranks.world > 1 and not other and run.checkpoints.is_sharded(run.progress.kept_step):
        weights = run.weights(rows=ranks.share(graph.num_nodes))
        table = Table(weights["table"].to(device), graph.num_nodes, ranks)
        stack.enter_context(table.shared())
        shared = weights, table.product
    found = Embeddings(run, settings.edges, other, device=device, shared=shared)
    columns = {"embedding": found.rows} | ({"sigma": found.sigmas} if settings.sigma else {})
    if whole:
        say("these vectors are of no one relation; with --relation, inner products score it")
        return _Vectors(directory, run.plan.dim - 1, found.spans, columns, metric="cosine")
    if not graph.types:
        return _Vectors(directory, run.plan.dim, found.spans, columns)

    directory, count = directory.doubled() if graph.types.directed else directory, graph.num_nodes
    later = [slice(span.start + count, span.stop + count) for span in found.spans]

    def of_relation(span: slice) -> Tensor:
        numbers = np.arange(span.start, span.stop)
        nodes, ends = numbers % count, numbers >= directory.sides[0].stop
        triples = found.triples(found.rows(slice(nodes[0], nodes[-1] + 1)), nodes)
        return torch.cat([triples.vectors(nodes[ends == end], relation, end) for end in (0, 1)])

    spans = found.spans + later * graph.types.directed
    return _Vectors(directory, run.plan.dim, spans, {"embedding": of_relation})


def _of_model(given: PathLike, settings: EmbedSettings, ranks: Ranks) -> _Vectors:
    if settings.graph or settings.sigma:
        raise UserError(f"{given} holds no encoder; --graph and --sigma need the RUN")
    model = open_model(given, ModelSettings(edges=settings.edges, device="cpu")).about_or_whole(
        settings.relation, settings.side
    )
    z, spans = model.z, list(chunks(len(model.z), SPAN_ROWS))
    ranks.check_same("run", z[0].tolist())
    metric = "cosine" if isinstance(model, TypedModel) else "inner_product"
    return _Vectors(model.directory, z.shape[1], spans, {"embedding": z.__getitem__}, metric)


def _claim_folder(output: Path) -> Path:
    restore_folder(output)
    for name in entries(output):
        if not _is_part(output / name):
            raise UserError(
                f"{output} holds {name!r}, which is no part of it; choose another output"
            )
    return output


def _is_part(path: Path) -> bool:
    return path.name.startswith("part-") and kind_of(path) == EMBEDDINGS
