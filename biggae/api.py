"""The commands as functions. Keyword arguments are the flags, and each returns what --json prints.

Imports are inside the functions, so that `import biggae` and `--help` need no torch.
"""

import os
import shlex
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from biggae import keywords as kw
from biggae.config import (
    EmbedSettings,
    EvaluateSettings,
    MatchSettings,
    ModelSettings,
    OutlierSettings,
    PrepareSettings,
    RecommendSettings,
    ScoreSettings,
    SearchSettings,
    SyntheticSettings,
    TrainSettings,
    fit_fields,
    read_config,
    refuse_unknown,
)
from biggae.console import log
from biggae.errors import UserError
from biggae.files import PathLike, local_path, without_credentials
from biggae.keywords import shows_keywords
from biggae.training.deadline import Deadline

if TYPE_CHECKING:
    from biggae.graph import Graph
    from biggae.serving.model import TrainedModel
    from biggae.training.loop import Callback

Summary = dict[str, Any]


@shows_keywords(PrepareSettings)
def prepare(
    edges: Any, output: PathLike, *, overwrite: bool = False, **settings: Unpack[kw.Prepare]
) -> Summary:
    """Turn an edge list into a GRAPH folder, with held-out edges."""
    from biggae.graph.prepare import prepare_graph

    return _described(
        prepare_graph(edges, local_path(output), PrepareSettings.build(settings), overwrite)
    )


def _described(graph: "Graph") -> Summary:
    return graph.summary | {"graph": str(graph.path), "hash": graph.hash}


@shows_keywords(TrainSettings)
def train(
    graph: PathLike,
    output: PathLike,
    *,
    config: PathLike | None = None,
    overwrite: bool = False,
    callback: "Callback | None" = None,
    **settings: Unpack[kw.Train],
) -> Summary:
    """Train on a GRAPH. The same command resumes an unfinished RUN."""
    chosen = TrainSettings.build(_over_config(config, settings))
    deadline = Deadline(chosen.seconds)
    from biggae.graph import Graph

    opened = Graph.open(graph)
    from biggae.training.train import train_run

    return train_run(opened, local_path(output), chosen, overwrite, None, callback, deadline)


@shows_keywords(EmbedSettings)
def embed(
    run: PathLike, output: PathLike, *, overwrite: bool = False, **settings: Unpack[kw.Embed]
) -> Summary:
    """Write every node's embedding, as .parquet, .csv, .npy or word2vec's .vec.

    The inner product of two is their score.
    """
    from biggae.io.outputs import EMBEDDINGS, write_output
    from biggae.io.vector_files import check_form
    from biggae.serving.parts import write_parts
    from biggae.serving.writing import WROTE, write_embeddings

    write = partial(write_embeddings, run, chosen := EmbedSettings.build(settings))
    in_parts = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ
    check_form(output, chosen.sigma, in_parts)
    if in_parts:
        return write_parts(output, EMBEDDINGS, [], write, WROTE)
    return write_output(output, EMBEDDINGS, overwrite, [], write, WROTE)


@shows_keywords(EvaluateSettings)
def evaluate(run: PathLike, *, all_ranks: bool = False, **settings: Unpack[kw.Evaluate]) -> Summary:
    """Measure a RUN on its test edges, beside baselines.

    With `all_ranks`, every rank of a torchrun job must call it, and they divide the work.
    """
    from biggae.evaluation.evaluate import evaluate_run
    from biggae.metrics.team import ALONE
    from biggae.runs.embedding import EmbeddingCache
    from biggae.runs.folder import Run
    from biggae.training.ranks import join_ranks

    chosen = EvaluateSettings.build(settings)
    with join_ranks("cpu") if all_ranks else nullcontext(ALONE) as team:
        cache = EmbeddingCache(Run.open(run, chosen.encoder), device=chosen.device, team=team)
        return evaluate_run(cache, chosen.ks, chosen.embeddings)


@shows_keywords(ScoreSettings)
def score(
    run: PathLike,
    pairs: Any,
    output: PathLike,
    *,
    overwrite: bool = False,
    **settings: Unpack[kw.Score],
) -> Summary:
    """Score given pairs, with a calibrated probability."""
    from biggae.io.outputs import PAIRS, write_output
    from biggae.serving.answers import write_scores

    write = partial(write_scores, run, pairs, ScoreSettings.build(settings))
    return write_output(output, PAIRS, overwrite, [pairs], write, "{pairs:,} scores")


@shows_keywords(RecommendSettings)
def recommend(
    run: PathLike,
    output: PathLike,
    *,
    overwrite: bool = False,
    all_ranks: bool = False,
    **settings: Unpack[kw.Recommend],
) -> Summary:
    """Predict new links: each node's best, or the graph's.

    With `all_ranks`, every rank of a torchrun job must call it, and writes a part of a folder.
    """
    from biggae.serving.answers import write_recommendations

    chosen = RecommendSettings.build(settings)
    if all_ranks and chosen.overall:
        raise UserError("ranks divide the queries, and --overall has none; run it alone")
    write = partial(write_recommendations, run, chosen)
    return _write_links(output, overwrite, chosen.files(), write, all_ranks)


@shows_keywords(SearchSettings)
def similar(
    run: PathLike,
    output: PathLike,
    *,
    overwrite: bool = False,
    all_ranks: bool = False,
    **settings: Unpack[kw.Similar],
) -> Summary:
    """Find the nodes most like a node, on its own side.

    With `all_ranks`, every rank of a torchrun job must call it, and writes a part of a folder.
    """
    from biggae.serving.answers import write_similar

    chosen = SearchSettings.build(settings)
    write = partial(write_similar, run, chosen)
    return _write_links(output, overwrite, chosen.files(), write, all_ranks)


def _write_links(
    output: PathLike, overwrite: bool, inputs: list, write: Callable[..., Summary], all_ranks: bool
) -> Summary:
    from biggae.io.outputs import PAIRS, write_output

    if not all_ranks:
        return write_output(output, PAIRS, overwrite, inputs, write, "{links:,} links")
    from biggae.serving.parts import write_parts

    return write_parts(output, PAIRS, inputs, write, "{links:,} links")


def match(
    run: PathLike,
    output: PathLike,
    *,
    overwrite: bool = False,
    encoder: Any = None,
    relation: Any = None,
) -> Summary:
    """Pair nodes off, each at most once, for the highest total score."""
    from biggae.io.outputs import PAIRS, write_output
    from biggae.serving.answers import write_matches

    write = partial(write_matches, run, MatchSettings(encoder=encoder, relation=relation))
    return write_output(output, PAIRS, overwrite, [], write, "{pairs:,} pairs")


@shows_keywords(OutlierSettings)
def outliers(
    run: PathLike, output: PathLike, *, overwrite: bool = False, **settings: Unpack[kw.Outliers]
) -> Summary:
    """Rank the nodes by how unusual their links and features are."""
    from biggae.io.outputs import OUTLIERS, write_output
    from biggae.serving.answers import write_outliers

    write = partial(write_outliers, run, OutlierSettings.build(settings))
    return write_output(output, OUTLIERS, overwrite, [], write, "{nodes:,} outlier scores")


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
    run: PathLike,
    output: PathLike,
    *,
    overwrite: bool = False,
    encoder: Any = None,
    graph: PathLike | None = None,
) -> Summary:
    """Write a MODEL folder that answers by itself, with no GRAPH, no encoder and no DGL."""
    from biggae.serving.export import export_run, open_cache

    chosen = ModelSettings.build({"encoder": encoder, "graph": graph, "device": "cpu"})
    return export_run(open_cache(run, chosen), local_path(output), overwrite)


@shows_keywords(ModelSettings)
def load(run: PathLike, **settings: Unpack[kw.Model]) -> "TrainedModel":
    """A RUN or a MODEL in memory, to call `recommend`, `similar`, `score` and the rest on."""
    from biggae.serving.export import open_model

    model = open_model(run, ModelSettings.build(settings), whole=True)
    model = deepcopy(model)  # with no tie to a mapped file, so that its folder may change or go
    model.scorer.first_stage.serve()
    return model


@shows_keywords(SyntheticSettings)
def dataset(name: str, output: PathLike, **settings: Unpack[kw.Synthetic]) -> Summary:
    """Write cora, citeseer, pubmed or a synthetic graph as parquet."""
    from biggae.io.datasets import write_dataset

    return write_dataset(name, local_path(output), dict(settings))


@shows_keywords(PrepareSettings, TrainSettings, EmbedSettings, EvaluateSettings)
def fit(
    edges: Any,
    /,
    output: PathLike,
    *,
    run: PathLike | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    callback: "Callback | None" = None,
    **settings: Unpack[kw.Fit],
) -> Summary:
    """Go from an edge list to embeddings: prepare, train, embed and evaluate."""
    given = _over_config(config, settings)
    refuse_unknown(given, fit_fields())
    # Every stage's mistakes are found before the first replaces anything.
    preparing = PrepareSettings.build(PrepareSettings.of_fit(given))
    training = TrainSettings.build(TrainSettings.of_fit(given))
    embedding = EmbedSettings.build(EmbedSettings.of_fit(given))
    EvaluateSettings.build(evaluating := EvaluateSettings.of_fit(given))
    deadline = Deadline(training.seconds)
    from biggae.evaluation.evaluate import passes_to_evaluate
    from biggae.graph.prepare import prepare_graph
    from biggae.io.outputs import EMBEDDINGS, protect_inputs, write_output
    from biggae.io.remote import is_remote
    from biggae.io.vector_files import check_form
    from biggae.runs.folder import FITTED_GRAPH, locked
    from biggae.serving.directory import Directory
    from biggae.serving.writing import PASSES_TO_EMBED, WROTE, check_embedding, write_embeddings
    from biggae.training.train import check_settings, check_trainable, train_run

    check_settings(training)
    check_form(output, embedding.sigma)
    inputs = [edges, *preparing.inputs().values()]
    name = Path(without_credentials(str(output))).name
    beside = name if is_remote(output) else local_path(output)
    folder = Path(f"{beside}.run") if run is None else local_path(run)

    def check(graph: "Graph") -> None:
        preset = check_trainable(graph, folder, training, overwrite)
        check_embedding(embedding, Directory.of(graph), preset.model)

    def write(path: Path) -> Summary:
        protect_inputs(folder, inputs)
        with locked(folder, overwrite):
            graph = prepare_graph(edges, folder / FITTED_GRAPH, preparing, overwrite, check)
        deadline.passes_after = PASSES_TO_EMBED + passes_to_evaluate(graph, training.decoder)
        trained = train_run(graph, folder, training, overwrite, None, callback, deadline)
        return write_embeddings(folder, embedding, path) | trained | {"prepared": _described(graph)}

    written = write_output(output, EMBEDDINGS, overwrite, [*inputs, config], write, WROTE)
    prepared = written.pop("prepared")
    measured = evaluate(folder, **evaluating)
    quoted = shlex.quote(f"./{folder}" if str(folder).startswith("-") else str(folder))
    targets = [edge["target"] for edge in prepared.get("edge_types", ())]
    one_target = (sum(targets) or prepared.get("relations", 0)) <= 1
    log.info(
        f"next, try:\n  biggae recommend {quoted} -o links.parquet --top 10"
        f"{' --relation R' * (not one_target)}\n"
        f"  biggae report {quoted} -o report.html"
    )
    return prepared | written | measured | {"rows": prepared["rows"]}  # of the edge list


def _over_config(config: PathLike | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    return read_config(config) | {
        name: value for name, value in settings.items() if value is not None
    }
