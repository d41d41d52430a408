"""The commands as functions. Keyword arguments are the flags, and each returns what --json prints.

Imports are inside the functions, so that `import biggae` and `--help` need no torch.
"""

import os
import shlex
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from biggae.config import (
    EmbedSettings,
    EvaluateSettings,
    ModelSettings,
    PrepareSettings,
    RecommendSettings,
    ScoreSettings,
    SearchSettings,
    Settings,
    TrainSettings,
    read_config,
)
from biggae.console import say
from biggae.files import PathLike, local_path, without_credentials

if TYPE_CHECKING:
    from biggae.graph.folder import Graph
    from biggae.serving.model import TrainedModel
    from biggae.training.loop import Callback

Summary = dict[str, Any]
NOT_IN_FIT = {"graph", "embeddings"}  # settings that are about another graph or other vectors


def prepare(edges: Any, output: PathLike, *, overwrite: bool = False, **settings: Any) -> Summary:
    """Turn an edge list into a GRAPH folder, with held-out edges."""
    from biggae.graph.prepare import prepare_graph

    return _described(
        prepare_graph(edges, local_path(output), PrepareSettings.build(settings), overwrite)
    )


def _described(graph: "Graph") -> Summary:
    return graph.summary | {"graph": str(graph.path), "hash": graph.hash}


def train(
    graph: PathLike,
    output: PathLike,
    *,
    config: PathLike | None = None,
    overwrite: bool = False,
    callback: "Callback | None" = None,
    **settings: Any,
) -> Summary:
    """Train on a GRAPH. The same command resumes an unfinished RUN."""
    chosen = TrainSettings.build(_over_config(config, settings))
    from biggae.graph.folder import Graph

    opened = Graph.open(graph)
    from biggae.training.train import train_run

    return train_run(opened, local_path(output), chosen, overwrite, callback=callback)


def embed(run: PathLike, output: PathLike, *, overwrite: bool = False, **settings: Any) -> Summary:
    """Write every node's embedding. The inner product of two is their score."""
    from biggae.io.outputs import EMBEDDINGS, write_output
    from biggae.serving.writing import WROTE, write_embeddings, write_parts

    chosen = EmbedSettings.build(settings)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
        return write_parts(run, local_path(output), chosen)
    return write_output(
        output, EMBEDDINGS, overwrite, [], partial(write_embeddings, run, chosen), WROTE
    )


def evaluate(run: PathLike, **settings: Any) -> Summary:
    """Measure a RUN on its test edges, beside baselines."""
    from biggae.evaluation.evaluate import evaluate_run
    from biggae.runs.embedding import EmbeddingCache
    from biggae.runs.folder import Run

    chosen = EvaluateSettings.build(settings)
    return evaluate_run(
        EmbeddingCache(Run.open(run, chosen.encoder), device=chosen.device),
        chosen.ks,
        chosen.embeddings,
    )


def score(
    run: PathLike, pairs: Any, output: PathLike, *, overwrite: bool = False, **settings: Any
) -> Summary:
    """Score given pairs, with a calibrated probability."""
    from biggae.io.outputs import PAIRS, write_output
    from biggae.serving.answers import write_scores

    write = partial(write_scores, run, pairs, ScoreSettings.build(settings))
    return write_output(output, PAIRS, overwrite, [pairs], write, "{pairs:,} scores")


def recommend(
    run: PathLike, output: PathLike, *, overwrite: bool = False, **settings: Any
) -> Summary:
    """Predict new links: each node's best, or the graph's."""
    from biggae.io.outputs import PAIRS, write_output
    from biggae.serving.answers import write_recommendations

    chosen = RecommendSettings.build(settings)
    write = partial(write_recommendations, run, chosen)
    return write_output(output, PAIRS, overwrite, chosen.files(), write, "{links:,} links")


def similar(
    run: PathLike, output: PathLike, *, overwrite: bool = False, **settings: Any
) -> Summary:
    """Find the nodes most like a node, on its own side."""
    from biggae.io.outputs import PAIRS, write_output
    from biggae.serving.answers import write_similar

    chosen = SearchSettings.build(settings)
    write = partial(write_similar, run, chosen)
    return write_output(output, PAIRS, overwrite, chosen.files(), write, "{links:,} links")


def match(
    run: PathLike, output: PathLike, *, overwrite: bool = False, encoder: Any = None
) -> Summary:
    """Pair nodes off, each at most once, for the highest total score."""
    from biggae.io.outputs import PAIRS, write_output
    from biggae.serving.answers import write_matches

    write = partial(write_matches, run, ModelSettings(encoder=encoder))
    return write_output(output, PAIRS, overwrite, [], write, "{pairs:,} pairs")


def report(
    run: PathLike, output: PathLike, *, overwrite: bool = False, encoder: Any = None
) -> Summary:
    """Write one HTML page on a RUN's quality."""
    from biggae.evaluation.report import write_report
    from biggae.io.outputs import REPORT, write_output
    from biggae.runs.folder import Run

    write = partial(write_report, Run.open(run, encoder))
    return write_output(output, REPORT, overwrite, [], write, "a report")


def export(
    run: PathLike, output: PathLike, *, overwrite: bool = False, encoder: Any = None
) -> Summary:
    """Write a MODEL folder that answers by itself, with no GRAPH, no encoder and no DGL."""
    from biggae.runs.folder import Run
    from biggae.serving.export import export_run

    return export_run(Run.open(run, encoder), local_path(output), overwrite)


def load(run: PathLike, **settings: Any) -> "TrainedModel":
    """A RUN or a MODEL in memory, to call `recommend`, `similar`, `score` and the rest on."""
    from biggae.serving.export import open_model

    model = open_model(run, ModelSettings.build(settings), calibrated=True, detailed=True)
    model = deepcopy(model)  # with no tie to a mapped file, so that its folder may change or go
    model.scorer.retriever.serve()
    return model


def dataset(name: str, output: PathLike, **settings: Any) -> Summary:
    """Write cora, citeseer, pubmed or a synthetic graph as parquet."""
    from biggae.io.datasets import write_dataset

    return write_dataset(name, local_path(output), settings)


def fit(
    edges: Any,
    /,
    output: PathLike,
    *,
    run: PathLike | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    callback: "Callback | None" = None,
    **settings: Any,
) -> Summary:
    """Go from an edge list to embeddings: prepare, train, embed and evaluate."""
    settings = _over_config(config, settings)
    stages: dict[type[Settings], dict[str, Any]] = {
        kind: {
            name: settings[name]
            for name in kind.declared() & settings.keys() - NOT_IN_FIT - {"relation"}
        }
        for kind in (TrainSettings, EmbedSettings, EvaluateSettings)
    }
    # --relation is the column here, so it is left to `prepare`.
    later = {name for chosen in stages.values() for name in chosen}
    # Every stage's mistakes are found before the first replaces anything.
    preparing = PrepareSettings.build({name: settings[name] for name in settings.keys() - later})
    training = TrainSettings.build(stages[TrainSettings])
    embedding = EmbedSettings.build(stages[EmbedSettings])
    EvaluateSettings.build(stages[EvaluateSettings])
    from biggae.graph.prepare import prepare_graph
    from biggae.io.outputs import EMBEDDINGS, protect_inputs, write_output
    from biggae.io.remote import is_remote
    from biggae.runs.folder import FITTED_GRAPH, locked
    from biggae.serving.naming import Directory
    from biggae.serving.writing import WROTE, check_embedding, write_embeddings
    from biggae.training.train import check_settings, check_trainable, train_run

    check_settings(training)
    inputs = [edges, *preparing.inputs().values()]
    beside = (
        Path(without_credentials(str(output))).name if is_remote(output) else local_path(output)
    )
    folder = Path(f"{beside}.run") if run is None else local_path(run)

    def check(graph: "Graph") -> None:
        plan = check_trainable(graph, folder, training, overwrite)
        check_embedding(embedding, Directory.of(graph), plan.model)

    def write(path: Path) -> Summary:
        protect_inputs(folder, inputs)
        with locked(folder, overwrite):
            graph = prepare_graph(edges, folder / FITTED_GRAPH, preparing, overwrite, check)
        trained = train_run(graph, folder, training, overwrite, callback=callback)
        return write_embeddings(folder, embedding, path) | trained | {"prepared": _described(graph)}

    written = write_output(output, EMBEDDINGS, overwrite, [*inputs, config], write, WROTE)
    prepared = written.pop("prepared")
    measured = evaluate(folder, **stages[EvaluateSettings])
    quoted = shlex.quote(f"./{folder}" if str(folder).startswith("-") else str(folder))
    say(
        f"next, try:\n  biggae recommend {quoted} -o links.parquet --top 10"
        f"{' --relation R' * (prepared.get('relations', 0) > 1)}\n"
        f"  biggae report {quoted} -o report.html"
    )
    return prepared | written | measured | {"rows": prepared["rows"]}  # of the edge list


def _over_config(config: PathLike | None, settings: dict[str, Any]) -> dict[str, Any]:
    return read_config(config) | {
        name: value for name, value in settings.items() if value is not None
    }
