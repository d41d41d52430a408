"""One self-contained page on whether to believe a run."""

from base64 import b64encode
from dataclasses import replace
from hashlib import sha256
from importlib.resources import files
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from torch import Tensor

from biggae.baselines import preferential_attachment
from biggae.evaluation import plots, text
from biggae.evaluation.evaluate import baselines, evaluate_run
from biggae.files import new_file
from biggae.graph import Graph, Nodes, locate
from biggae.metrics.heldout import Comparison, HeldOut, sample_of
from biggae.metrics.labels import NodeLabels
from biggae.metrics.protocols import Protocols
from biggae.runs.embedding import EmbeddingCache
from biggae.runs.folder import Run
from biggae.scoring import ModelScorer
from biggae.serving.directory import Directory
from biggae.serving.links import LinkSearch
from biggae.serving.model import TrainedModel
from biggae.serving.outliers import surprisals_of

TOP, OUTLIERS = 100, 10
MAP_NODES = 1500
EXAMPLE_NODES, EXAMPLE_HISTORY, EXAMPLE_LINKS = 8, 8, 5


def write_report(run: Run, output: Path) -> dict[str, Any]:
    graph, cache = run.graph, EmbeddingCache(run)
    z, result = cache.first_stage("train").z, evaluate_run(cache, [10, 50])
    model = replace(TrainedModel.of(cache, detailed=True), surprisals=surprisals_of(cache, "all"))
    examples, script = _example_nodes(model), files(__package__).joinpath("map.js").read_text()
    page: dict[str, Any] = {
        "script": script,
        "script_hash": b64encode(sha256(script.encode()).digest()).decode(),
        "hubs": _hubs(model),
        "map": _map(graph, z, model.directory, examples),
        "learning": plots.learning_curves(run.metrics(), run.progress.kept_step),
        "name": run.path.resolve().name,
        "graph": graph.summary,
        "preset": run.preset.describe(),
        "progress": run.progress,
        "test": result["test"],
        "verdicts": text.verdicts(result),
        "examples": [_example(model, node) for node in examples[:, None]],
        "outliers": _outliers(model),
        "top": None,
        "labels": result["labels"] and (*text.label_table(result), text.label_verdicts(result)),
    }
    if result["test"]:
        graph = (cache := cache.before_test()).graph
        held = HeldOut.of(graph, "test", run.inherited)
        if graph.schema.sole_target is not None:  # whose scores would not compare
            page["top"] = _top_predictions(graph, held, cache.scorer("train"))
        page["relations"] = text.relation_rows(result)
        page["titles"], page["groups"] = text.comparison(result)
        page["by_degree"] = plots.by_degree({"model": result["test"]} | result["baselines"])
        page["curves"] = _curves(cache, held.warm) if held.warm else None
    loader, strict = jinja2.PackageLoader("biggae", "evaluation"), jinja2.StrictUndefined
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=strict)
    templates.filters["n"] = "{:,}".format
    with new_file(output) as partial:
        partial.write_text(templates.get_template("report.html").render(page), encoding="utf-8")
    return {"top_predictions": page["top"]}


def _top_predictions(graph: Graph, held: HeldOut, scorer: ModelScorer) -> dict[str, int]:
    """How many of the best new pairs are test edges, for the model and for degrees alone."""
    protocols, train, schema = Protocols(graph, held), graph.adjacency("train"), graph.schema
    etype = schema.etype(schema.targets[0])
    (src, dst), found = map(train.warm_nodes, schema.ends(etype)), {}
    for name, searched in {"model": scorer, "degree": preferential_attachment(train)}.items():
        search = LinkSearch(searched, protocols.known_before, etype, groups=graph.groups)
        links = search.overall(src, dst, TOP, schema.is_symmetric(etype))
        found[name] = int(protocols.targets.contains(links.src, links.dst, etype).sum())
    return found | {"of": len(links.src)}


def _curves(cache: EmbeddingCache, compared: Comparison) -> str:
    scorers = [("model", cache.scorer("train")), *baselines(cache)]
    scores = {name: np.concatenate(compared.scores(scorer)) for name, scorer in scorers}
    return plots.curves(scores, np.arange(len(scores["model"])) < compared.edges.shape[1])


def _map(
    graph: Graph, z: Tensor, directory: Directory, wanted: np.ndarray
) -> dict[str, Any] | None:
    """A sample of the nodes, and the `wanted` ones, coloured by their first label."""
    entries, classes, names = NodeLabels.of(graph)
    labelled, first = np.unique(entries, return_index=True)
    nodes = np.union1d(sample_of(graph.num_nodes, MAP_NODES), wanted)
    if len(nodes) < 5:
        return None
    if len(labelled) < 5:
        classes = graph.schema.ntypes_of(nodes)
        names = [s.name for s in graph.node_types]
    else:
        classes = np.append(classes[first], len(names))[locate(labelled, nodes)]
        names = [*names, "no label"]
    return plots.node_map(z.numpy()[nodes], classes, names) | {"titles": _titles(directory, nodes)}


def _titles(directory: Directory, nodes: Nodes) -> list[str]:
    labels = directory.labels(nodes, *directory.schema.node_types)
    return list(starmap(_title, zip_longest(*(c.to_pylist() if c else [] for c in labels))))


def _title(id_: Any, name: str | None, ntype: str | None = None) -> str:
    own = f"{ntype} {id_}" if ntype else str(id_)
    return f"{name} ({own})" if name else own


def _example_nodes(model: TrainedModel) -> np.ndarray:
    """Of the targets' src types, from the largest hub down to the median degree."""
    schema = model.schema
    ntypes = dict.fromkeys(schema.edge_types[place].src for place in schema.targets)
    nodes = np.hstack([ntype.nodes for ntype in ntypes])
    by_degree = nodes[np.argsort(-model.known.degrees_of(nodes), kind="stable")]
    return by_degree[
        np.unique(np.geomspace(1, len(by_degree) // 2 + 1, EXAMPLE_NODES).astype(int) - 1)
    ]


def _example(model: TrainedModel, node: np.ndarray) -> dict[str, Any]:
    """A node's history, beside what `recommend --explain` gives it."""
    directory, schema = model.directory, model.schema
    (_, eids), relation = model.known.eids(node), None
    history = np.unique(model.known.indices[eids])
    ntype = schema.node_types[schema.ntypes_of(node)[0]]
    if schema.relations and model.known.etypes is not None:  # the one that it has most often
        counts = np.bincount(model.known.etypes[eids], minlength=schema.num_etypes)
        own = [place for place in schema.targets if schema.edge_types[place].src == ntype]
        relation = schema.relations[max(own, key=lambda place: counts[schema.etype(place)])]
    shown = history[np.argsort(-model.known.degrees_of(history), kind="stable")[:EXAMPLE_HISTORY]]
    ids = directory.labels(node, ntype).ids.to_pylist()
    answers = []
    for row in model.recommend(ids, top=EXAMPLE_LINKS, explain=True, relation=relation).to_pylist():
        columns = (row.get(f"because{suffix}", []) for suffix in ("", "_names", "_types"))
        title = _title(row["dst"], row.get("dst_name"), row.get("dst_type"))
        answers.append((title, list(starmap(_title, zip_longest(*columns)))))
    return {
        "node": _titles(directory, node)[0],
        "relation": relation,
        "history": _titles(directory, shown),
        "more": len(history) - len(shown),
        "answers": answers,
    }


def _outliers(model: TrainedModel) -> list[dict[str, Any]]:
    rows = model.outliers(top=OUTLIERS).to_pylist()
    return [row | {"title": _title(row["id"], row.get("name"), row.get("type"))} for row in rows]


def _hubs(model: TrainedModel) -> list[tuple[str, int]]:
    hubs: list[tuple[str, int]] = []
    for ntype in model.schema.node_types:
        degrees = model.known.degrees[ntype.start : ntype.stop]
        largest = np.argsort(-degrees, kind="stable")[:3]
        titles = _titles(model.directory, largest + ntype.start)
        hubs += zip(titles, degrees[largest].tolist(), strict=True)
    return hubs
