"""One self-contained page on whether to believe a run."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from torch import Tensor

from biggae.evaluation import plots, text
from biggae.evaluation.baselines import preferential_attachment
from biggae.evaluation.evaluate import baselines, evaluate_run
from biggae.evaluation.typed import typed_baselines
from biggae.files import new_file
from biggae.graph.folder import Graph, Side
from biggae.graph.pairs import locate
from biggae.metrics.heldout import HeldOut, sample_of
from biggae.metrics.labels import labelled_nodes
from biggae.metrics.protocols import Protocols
from biggae.metrics.triples import HeldTriples, within_relations
from biggae.ops.search import Searchable
from biggae.runs.embedding import EmbeddingCache
from biggae.runs.folder import Run
from biggae.serving.links import LinkSearch
from biggae.serving.model import TrainedModel
from biggae.serving.naming import Directory
from biggae.serving.typed import model_of

TOP = 100
MAP_NODES = 1500
EXAMPLE_NODES, EXAMPLE_HISTORY, EXAMPLE_LINKS = 8, 8, 5


def write_report(run: Run, output: Path) -> dict[str, Any]:
    graph, matrices = run.graph, EmbeddingCache(run)
    z, result = matrices("train"), evaluate_run(matrices, [10, 50])
    model = model_of(matrices, detailed=True)
    examples, script = _example_nodes(model), files(__package__).joinpath("map.js").read_text()
    page: dict[str, Any] = {
        "script": script,
        "script_hash": b64encode(sha256(script.encode()).digest()).decode(),
        "hubs": _hubs(model),
        "map": _map(graph, z, model.directory, examples),
        "learning": plots.learning_curves(run.metrics(), run.progress.kept_step),
        "name": run.path.resolve().name,
        "graph": graph.summary,
        "plan": run.plan.describe(),
        "progress": run.progress,
        "test": result["test"],
        "verdicts": text.verdicts(result),
        "examples": [_example(model, node) for node in examples[:, None]],
        "top": None,
    }
    if result["test"]:
        if not graph.types:
            held = HeldOut.of(graph, "test", run.inherited)
            page["top"] = _top_predictions(graph, held, matrices.scorer("train"))
        page["relations"] = text.relation_rows(result)
        page["titles"], page["groups"] = text.comparison(result)
        page["by_degree"] = plots.by_degree({"model": result["test"]} | result["baselines"])
        page["curves"] = (
            (_typed_curves(matrices) if graph.types else _curves(matrices, held))
            if result["test"]["auc"]
            else None
        )
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("biggae", "evaluation"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters["n"] = "{:,}".format
    with new_file(output) as partial:
        partial.write_text(templates.get_template("report.html").render(page), encoding="utf-8")
    return {"top_predictions": page["top"]}


def _top_predictions(graph: Graph, held: HeldOut, scorer: Searchable) -> dict[str, int]:
    """How many of the best new pairs are test edges, for the model and for degrees alone."""
    protocols = Protocols(graph, held)
    src, dst = protocols.warm_nodes(0), protocols.warm_nodes(-1)
    found = {}
    for name, own in (
        ("model", scorer),
        ("degree", preferential_attachment(graph.adjacency("train"))),
    ):
        links = LinkSearch(own, protocols.known_before).overall(src, dst, TOP)
        found[name] = int(protocols.are_targets(*links[:2]).sum())
    return found | {"of": len(links.src)}


def _curves(matrices: EmbeddingCache, held: HeldOut) -> str:
    pairs = np.hstack([held.edges, held.negatives])
    scores = {"model": matrices.scorer("train").pairs(*pairs)}
    scores |= {name: scorer.pairs(*pairs) for name, scorer in baselines(matrices)}
    return plots.curves(scores, np.arange(pairs.shape[1]) < len(held))


def _typed_curves(matrices: EmbeddingCache) -> str:
    held = HeldTriples.of(matrices.graph, "test", matrices.run.inherited)
    contest, scorers = (
        held.contests[:2],
        [("model", matrices.triples("train")), *typed_baselines(matrices)],
    )
    scores = {
        name: np.concatenate(within_relations(list(map(own.scores, contest)), contest))
        for name, own in scorers
    }
    return plots.curves(scores, np.arange(len(scores["model"])) < held.warm.shape[1])


def _map(
    graph: Graph, z: Tensor, directory: Directory, wanted: np.ndarray
) -> dict[str, Any] | None:
    """A sample of the nodes, and the `wanted` ones."""
    labelled, labels, names = labelled_nodes(graph)
    nodes = np.union1d(sample_of(graph.num_nodes, MAP_NODES), wanted)
    if len(nodes) < 5:
        return None
    if len(labelled) < 5:
        classes, names = (nodes >= graph.sides[0].stop).astype(int), [s.name for s in graph.sides]
    else:
        classes, names = (
            np.append(labels, len(names))[locate(labelled, nodes)],
            [*names, "no label"],
        )
    titles = [
        title
        for side in graph.sides
        for title in _titles(directory, nodes[(side.start <= nodes) & (nodes < side.stop)], side)
    ]
    return plots.node_map(z.numpy()[nodes], classes, names) | {"titles": titles}


def _titles(directory: Directory, nodes: np.ndarray, side: Side) -> list[str]:
    ids, names = directory.labels(nodes, side)
    return list(
        map(_title, ids.to_pylist(), [None] * len(ids) if names is None else names.to_pylist())
    )


def _title(id_: Any, name: str | None) -> str:
    return f"{name} ({id_})" if name else str(id_)


def _example_nodes(model: TrainedModel) -> np.ndarray:
    """From the largest hub down to the median degree."""
    by_degree = np.argsort(-model.known.degrees[: model.directory.ends[0].stop], kind="stable")
    return by_degree[
        np.unique(np.geomspace(1, len(by_degree) // 2 + 1, EXAMPLE_NODES).astype(int) - 1)
    ]


def _example(model: TrainedModel, node: np.ndarray) -> dict[str, Any]:
    """A node's history, beside what `recommend --explain` gives it."""
    directory, (src, dst) = model.directory, model.directory.ends
    (_, slots), relation = model.known.slots(node), None
    history = np.unique(model.known.indices[slots])
    if directory.relations and model.known.kinds is not None:  # the one that it has most often
        kinds, per_relation = model.known.kinds[slots], 1 + model.known.types.oriented
        own = kinds[kinds % per_relation == 0] // per_relation
        relation = directory.relations[int(np.bincount(own, minlength=1).argmax())]
    shown = history[np.argsort(-model.known.degrees_of(history), kind="stable")[:EXAMPLE_HISTORY]]
    ids = directory.labels(node, src).ids.to_pylist()
    answers = [
        (
            _title(row["dst"], row.get("dst_name")),
            list(starmap(_title, zip_longest(row["because"], row.get("because_names", [])))),
        )
        for row in model.recommend(
            ids, top=EXAMPLE_LINKS, explain=True, relation=relation
        ).to_pylist()
    ]
    return {
        "node": _titles(directory, node, src)[0],
        "relation": relation,
        "history": _titles(directory, shown, dst),
        "more": len(history) - len(shown),
        "answers": answers,
    }


def _hubs(model: TrainedModel) -> list[tuple[str, int]]:
    hubs: list[tuple[str, int]] = []
    for side in model.directory.sides:
        degrees = model.known.degrees[side.start : side.stop]
        largest = np.argsort(-degrees, kind="stable")[:3]
        hubs += zip(
            _titles(model.directory, largest + side.start, side),
            degrees[largest].tolist(),
            strict=True,
        )
    return hubs
