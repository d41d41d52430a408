"""What `embed` writes: one file, or under torchrun a folder with a part from each rank."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from biggae.config import EmbedSettings
from biggae.console import say
from biggae.errors import UserError
from biggae.files import entries, new_folder, restore_folder
from biggae.graph.folder import Graph
from biggae.io.outputs import EMBEDDINGS, claim, kind_of, write_tables
from biggae.runs.folder import Run
from biggae.serving.embedding import Embeddings, chosen_sides
from biggae.training.ranks import join_ranks


def write_embeddings(
    run: Run, output: Path, settings: EmbedSettings, overwrite: bool
) -> dict[str, Any]:
    other = None if settings.graph is None else Graph.open(settings.graph)
    rows = sum(map(len, chosen_sides(other or run.graph, settings.side)))
    notes = {"metric": "inner_product", "edges": settings.edges}
    with join_ranks("cpu") as ranks, ExitStack() as stack:
        ranks.check_same("run", [run.manifest, run.progress.kept_step])
        if ranks.world == 1:
            path = claim(output, EMBEDDINGS, overwrite)
        else:
            folder = (
                stack.enter_context(new_folder(_claim_folder(output), _is_part))
                if ranks.leads
                else None
            )
            path = Path(ranks.exchange(str(folder))[0]) / f"part-{ranks.rank:05}.parquet"
            if not path.parent.is_dir():
                raise UserError(f"rank {ranks.rank} cannot see {output}; write to shared storage")
        embeddings = Embeddings(run, settings.edges, other)
        write_tables(
            path, EMBEDDINGS, embeddings.tables(settings.side, ranks.rank, ranks.world), notes
        )
        ranks.exchange(None)  # all parts are whole before the folder gets its name
    say(f"wrote {rows:,} embeddings of width {embeddings.dim} to {output}")
    return {"output": str(output), "rows": rows, "dim": embeddings.dim}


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
