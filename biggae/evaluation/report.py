"""One self-contained page on whether to believe a run."""

import warnings
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from torch import Tensor

from biggae.config import RecommendSettings
from biggae.console import say
from biggae.evaluation import plots, text
from biggae.evaluation.baselines import preferential_attachment
from biggae.evaluation.evaluate import baselines, evaluate_run
from biggae.files import new_file
from biggae.graph.folder import Graph
from biggae.metrics.heldout import HeldOut, sample_of
from biggae.metrics.labels import labelled_nodes
from biggae.metrics.protocols import Protocols
from biggae.ops.search import InnerProduct
from biggae.runs.folder import Run
from biggae.serving.embedding import EmbeddingCache
from biggae.serving.links import Links, LinkSearch
from biggae.serving.model import TrainedModel

TOP = 100
MAP_NODES = 1500
EXAMPLE_NODES, EXAMPLE_LINKS = 8, 5


def write_report(run: Run, output: Path) -> dict[str, Any]:
    graph, matrices = run.graph, EmbeddingCache(run)
    z, result = matrices("train"), evaluate_run(matrices, [10, 50])
    page: dict[str, Any] = {
        "name": run.path.resolve().name,
        "graph": graph.summary,
        "plan": run.plan.describe(),
        "progress": run.progress,
        "test": result["test"],
        "verdicts": text.verdicts(result),
        "examples": _examples(TrainedModel.of(matrices)),
        "top": None,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a label in a script that the font lacks
        page["learning"] = plots.learning_curves(run.metrics(), run.progress.kept_step)
        page["map"] = _map(graph, z)
    if result["test"]:
        held = HeldOut.of(graph, "test", run.inherited)
        page["top"] = _top_predictions(graph, held, z)
        page["titles"], page["groups"] = text.comparison(result)
        page["by_degree"] = plots.by_degree({"model": result["test"]} | result["baselines"])
        page["curves"] = _curves(matrices, held) if result["test"]["auc"] else None
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("biggae", "evaluation"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters["n"] = "{:,}".format
    with new_file(output) as partial:
        partial.write_text(templates.get_template("report.html").render(page), encoding="utf-8")
    say(f"wrote {output}")
    return {"output": str(output), "top_predictions": page["top"]}


def _top_predictions(graph: Graph, held: HeldOut, z: Tensor) -> dict[str, int]:
    """How many of the best new pairs are test edges, for the model and for degrees alone."""
    protocols = Protocols(graph, held)
    src, dst = protocols.warm_nodes(0), protocols.warm_nodes(-1)
    found = {}
    for name, vectors in (
        ("model", z),
        ("degree", preferential_attachment(graph.adjacency("train")).z),
    ):
        links = LinkSearch(vectors, protocols.known_before).overall(src, dst, TOP)
        found[name] = int(protocols.are_targets(*links[:2]).sum())
    return found | {"of": len(links.src)}


def _curves(matrices: EmbeddingCache, held: HeldOut) -> str:
    pairs = np.hstack([held.edges, held.negatives])
    scores = {"model": InnerProduct(matrices("train")).pairs(*pairs)}
    scores |= {name: scorer.pairs(*pairs) for name, scorer in baselines(matrices)}
    return plots.curves(scores, np.arange(pairs.shape[1]) < len(held))


def _map(graph: Graph, z: Tensor) -> str | None:
    nodes, classes, names = labelled_nodes(graph)
    if len(nodes) < 5:
        nodes, names = np.arange(graph.num_nodes), [side.name for side in graph.sides]
        classes = (nodes >= graph.sides[0].stop).astype(int)
    sample = sample_of(len(nodes), MAP_NODES)
    return (
        plots.node_map(z.numpy()[nodes[sample]], classes[sample], names)
        if len(sample) >= 5
        else None
    )


def _examples(model: TrainedModel) -> dict[str, list[str]]:
    """What `recommend` gives some nodes, from the largest hub down to the median degree."""
    known, sides = model.known, model.directory.ends
    by_degree = np.argsort(-known.degrees[: sides[0].stop], kind="stable")
    askers = by_degree[
        np.unique(np.geomspace(1, len(by_degree) // 2 + 1, EXAMPLE_NODES).astype(int) - 1)
    ]
    search = model.search(RecommendSettings(exact=True))
    found = search.top(askers, np.arange(sides[1].start, sides[1].stop), EXAMPLE_LINKS)
    examples: dict[str, list[str]] = {}
    for row in model.directory.link_table(Links.joined(list(found)), sides).to_pylist():
        src, dst = (
            f"{name} ({row[end]})" if (name := row.get(f"{end}_name")) else str(row[end])
            for end in ("src", "dst")
        )
        examples.setdefault(src, []).append(dst)
    return examples
