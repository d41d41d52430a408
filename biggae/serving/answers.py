"""What `score`, `recommend`, `similar` and `match` write."""

from pathlib import Path
from typing import Any

import numpy as np

from biggae.config import ScoreSettings
from biggae.console import say, warn
from biggae.io.outputs import PAIRS, write_tables
from biggae.io.spill import chunks
from biggae.serving.model import TrainedModel
from biggae.serving.queries import Query


def write_scores(
    model: TrainedModel, pairs: Any, output: Path, settings: ScoreSettings
) -> dict[str, Any]:
    nodes = model.directory.pairs(pairs, settings)
    parts = [nodes[:, part] for part in chunks(nodes.shape[1])] or [nodes]
    share = model.calibration and model.calibration.non_edge_share
    share = share and (share if settings.prior is None else 1 - settings.prior)
    notes = {"non_edge_share": str(share)} if share else {}
    rows = write_tables(
        output, PAIRS, (model.score_table(src, dst, settings.prior) for src, dst in parts), notes
    )
    if share:
        mend = "; --prior changes that" * (settings.prior is None)
        say(f"probability assumes that {100 * (1 - share):.2g}% of these pairs are links{mend}")
    else:
        say("no probability: the graph has no validation edges to calibrate on")
    if propagated := sum(int(model.propagated.contains(*part).sum()) for part in parts):
        mend = "; --edges train leaves held-out ones out" * (settings.edges == "all")
        warn(
            f"{propagated:,} of the pairs are edges that were propagated, so their scores are "
            f"inflated{mend}"
        )
    say(f"wrote {rows:,} scores to {output}")
    return {"output": str(output), "pairs": rows, "propagated": propagated, "non_edge_share": share}


def write_links(query: Query, output: Path) -> dict[str, Any]:
    rows = write_tables(output, PAIRS, query.tables())
    say(f"wrote {rows:,} links to {output}")
    exact = query.search.recall is None
    recall = 1.0 if exact else query.search.recall
    return {"output": str(output), "links": rows, "exact": exact, "recall": recall}


def write_matches(model: TrainedModel, output: Path) -> dict[str, Any]:
    table = model.match()
    method = table.schema.metadata[b"biggae.method"].decode()
    rows = write_tables(output, PAIRS, [table], {"method": method})
    total, unmatched = (
        float(table["score"].to_numpy().sum(dtype=np.float64)),
        len(model.z) - 2 * rows,
    )
    how = (
        "an optimal matching" if method == "optimal" else "greedy, over each node's best candidates"
    )
    say(
        f"wrote {rows:,} pairs to {output}: {how}; total score {total:,.1f}, "
        f"{unmatched:,} nodes left"
    )
    return {
        "output": str(output),
        "pairs": rows,
        "method": method,
        "total": total,
        "unmatched": unmatched,
    }
