"""What `score`, `recommend`, `similar`, `match` and `outliers` write."""

from pathlib import Path
from typing import Any

import numpy as np

from biggae.config import (
    MatchSettings,
    ModelSettings,
    OutlierSettings,
    RecommendSettings,
    ScoreSettings,
    SearchSettings,
)
from biggae.console import log
from biggae.files import PathLike, local_path
from biggae.io.outputs import OUTLIERS, PAIRS, write_tables
from biggae.io.spill import chunks
from biggae.metrics.team import ALONE, Team
from biggae.serving.directory import Directory
from biggae.serving.edge_lists import read_pairs
from biggae.serving.export import is_exported, open_cache, open_model
from biggae.serving.outliers import outlier_table, surprisals_of
from biggae.serving.requests import Recommendation, Request, Similarity


def write_scores(
    run: PathLike, pairs: Any, settings: ScoreSettings, output: Path
) -> dict[str, Any]:
    model = open_model(run, settings, calibrated=True)
    edges = read_pairs(model.directory, pairs, settings)
    share = model.calibration and model.calibration.non_edge_share
    share = share and (share if settings.prior is None else 1 - settings.prior)
    notes = {"non_edge_share": str(share)} if share else {}
    rows = write_tables(output, PAIRS, model.score_tables(edges, settings.prior), notes)
    if share:
        mend = "; --prior changes that" * (settings.prior is None)
        log.info(f"probability assumes that {100 - 100 * share:.2g}% of the pairs are links{mend}")
    else:
        log.info("no probability: the graph has no validation edges to calibrate on")
    known = (model.known.contains(*edges[:, part]) for part in chunks(edges.shape[1]))
    if (propagated := sum(int(found.sum()) for found in known)) and not model.repeats:
        mend = "; --edges train leaves held-out ones out" * (settings.edges == "all")
        log.warning(
            f"{propagated:,} of the pairs are edges that were propagated, so their scores are "
            f"inflated{mend}"
        )
    return {"pairs": rows, "propagated": propagated, "non_edge_share": share}


def write_recommendations(
    run: PathLike, settings: RecommendSettings, output: Path, team: Team = ALONE
) -> dict[str, Any]:
    detailed = bool(settings.where or settings.explain or settings.history is not None)
    model = open_model(run, settings, detailed=detailed)
    if model.dropped_rows and settings.exclude is None:
        log.info(
            f"--min-weight or a weight of 0 dropped {model.dropped_rows:,} rows, whose pairs may "
            "come back as answers; to prevent that, give the edge list to --exclude"
        )
    return _write_links(Recommendation(model, settings, guess=True), output, team)


def write_similar(
    run: PathLike, settings: SearchSettings, output: Path, team: Team = ALONE
) -> dict[str, Any]:
    model = open_model(run, settings, detailed=bool(settings.where))
    return _write_links(Similarity(model, settings, guess=True), output, team)


def _write_links(request: Request, output: Path, team: Team) -> dict[str, Any]:
    team.check_same("number of queries", len(request.queries))
    request.queries = request.queries[team.share(len(request.queries))]
    request.own_strangers = team.share(len(request.strangers))
    written, search = write_tables(output, PAIRS, request.tables()), request.search
    own = [written, search.recall is None and not search.shortlisted, search.recall]  # None is NaN
    rows, exact, recalls = team.joined(np.array([own], float)).T
    recall = 1.0 if exact.all() else min(recalls[recalls >= 0].tolist(), default=None)
    return {"links": int(rows.sum()), "exact": bool(exact.all()), "recall": recall}


def write_matches(run: PathLike, settings: MatchSettings, output: Path) -> dict[str, Any]:
    model = open_model(run, ModelSettings(encoder=settings.encoder))
    table = model.match(settings.relation)
    method = table.schema.metadata[b"biggae.method"].decode()
    rows = write_tables(output, PAIRS, [table], {"method": method})
    total = float(table["score"].to_numpy().sum(dtype=np.float64))
    ends = model.directory.ends(model.directory.relation(settings.relation))
    unmatched = sum(map(len, {side.ntype for side in ends})) - 2 * rows
    how = "an optimal matching" if method == "optimal" else "greedy, over the best candidates"
    log.info(f"{how}; total score {total:,.1f}, {unmatched:,} nodes left")
    return {"pairs": rows, "method": method, "total": total, "unmatched": unmatched}


def write_outliers(run: PathLike, settings: OutlierSettings, output: Path) -> dict[str, Any]:
    if is_exported(local_path(run)):
        table = open_model(run, settings).outlier_table(settings)
    else:  # with no TrainedModel, whose pair decoder would count its paths in vain
        graph = (cache := open_cache(run, settings)).graph
        columns = {ntype.name: graph.columns(ntype) for ntype in graph.node_types if settings.where}
        found = surprisals_of(cache, settings.edges)
        table = outlier_table(found, Directory.of(graph), columns, settings)
    return {"nodes": write_tables(output, OUTLIERS, [table])}
