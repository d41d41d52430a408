"""Small graphs, dense references, and ways to run the command line."""

import contextlib
import io
import os
import resource
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy import sparse
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

import biggae
from biggae.cli import main
from biggae.config import TrainSettings
from biggae.graph.folder import Graph
from biggae.kernels.sparse import Csr
from biggae.metrics.ranks import FilteredRanks
from biggae.models.presets.base import Shape
from biggae.models.presets.registry import resolve
from biggae.runs.checkpoints import load_into
from biggae.runs.embedding import Embeddings
from biggae.runs.folder import Run
from biggae.training.sizing import ON_HOST
from biggae.training.start import initialise
from biggae.training.timing import with_timing
from biggae.training.trainer import Trainer

ROOT = Path(__file__).parent.parent
LEAST_GAIN = 0.02  # in held-out MRR
needs_dgl = pytest.mark.skipif(find_spec("dgl") is None, reason="DGL is not installed")
SAMPLERS = [pytest.param("dgl", marks=needs_dgl), "torch"]


def real(name):
    path = Path(os.environ.get("BIGGAE_DATA", "no-data")) / name
    if not path.exists():
        pytest.skip(f"BIGGAE_DATA does not hold {name}")
    return path


def communities(nodes=200, rows=1200, groups=8, seed=0):
    """Edges mostly within groups, with a few hubs, and a node table that hints at the group."""
    rng = np.random.default_rng(seed)
    src = (nodes * rng.random(rows) ** 1.5).astype(int)
    near = rng.integers(nodes // groups, size=rows) * groups + src % groups
    dst = np.where(rng.random(rows) < 0.9, near, rng.integers(nodes, size=rows))
    group = np.arange(nodes) % groups
    features = rng.standard_normal((groups, 6))[group] + rng.standard_normal((nodes, 6))
    edges = pa.table({"src": src, "dst": dst, "strength": rng.uniform(0.2, 3, rows)})
    return edges, pa.table({"id": np.arange(nodes), "features": list(features), "label": group})


def nearest_neighbours(nodes=400, two_sided=False):
    """Points on a sphere, each linked to its nearest. The features hide the points among noise."""
    rng = np.random.default_rng(0)
    points = normalize(rng.standard_normal((nodes, 5)))
    queries = normalize(rng.standard_normal((nodes, 5))) if two_sided else points
    dst = np.argsort(-queries @ points.T)[:, :13].ravel()
    edges = {
        "src": np.arange(nodes).repeat(13),
        "dst": dst,
        "strength": rng.uniform(0.2, 3, len(dst)),
    }
    features = np.c_[points * 5**0.5, rng.standard_normal((nodes, 11))]
    return pa.table(edges), pa.table({"id": np.arange(nodes), "features": list(features)})


def triples(nodes=160, rows=2400, groups=8, seed=0, alike=False):
    """Each relation leads from a group to the one so many further on. `treats` takes even ids.

    With `alike`, each joins nodes that are alike in its own way.
    """
    rng = np.random.default_rng(seed)
    kinds, src = rng.integers(3, size=rows), rng.integers(nodes, size=rows)
    src -= (kinds == 1) * (src % 2)
    dst = rng.integers(nodes // groups, size=rows) * groups + (src + kinds + 1) % groups
    if alike:
        sizes = np.array([5, groups, groups])[kinds]
        dst = rng.integers(nodes // sizes) * sizes + src % sizes
    columns = {"src": src, "dst": dst, "kind": np.array(["causes", "treats", "follows"])[kinds]}
    columns |= {"strength": rng.uniform(0.2, 3, rows), "at": rng.permutation(rows)}
    return pa.table(columns), communities(nodes, groups=groups)[1]


BUYS, KNOWS, HAS = ("user", "buys", "item"), ("user", "knows", "user"), ("item", "has", "tag")
NON_EDGES = dict(
    zip(("src", "dst"), np.random.default_rng(0).integers(150, size=(3000, 2)).T, strict=True)
)


def shop_columns(users=200, items=150, seed=0):
    """Tables by type, whose ids collide. Nodes lie on a sphere, and are linked to their nearest.

    Users have vectors, items have a price and a name, and tags have no table.
    """
    rng = np.random.default_rng(seed)
    sizes = {"user": users, "item": items, "tag": 30}
    points = {ntype: normalize(rng.standard_normal((size, 4))) for ntype, size in sizes.items()}
    tables = {}
    for (src, relation, dst), count in {BUYS: 10, KNOWS: 4, HAS: 2}.items():
        nearest = np.argsort(-points[src] @ points[dst].T)[:, :count].ravel()
        ends = {"src": np.arange(sizes[src]).repeat(count), "dst": nearest}
        tables[src, relation, dst] = ends
    features = np.c_[points["user"] * 2, rng.standard_normal((users, 6))]
    tables["user"] = {"id": np.arange(users), "features": list(features)}
    tables["item"] = {"id": np.arange(items), "name": [f"thing {n}" for n in range(items)]}
    tables["item"]["price"] = points["item"][:, 0] + rng.standard_normal(items)
    for ntype in ("user", "item"):
        tables[ntype]["region"] = np.where(points[ntype][:, 0] > 0, "north", "south")
    return tables


def shop():
    import pandas as pd  # which a bare install and a GPU's machine may lack

    return {key: pd.DataFrame(columns) for key, columns in shop_columns().items()}


def turned(edges):
    return edges.rename(columns={"src": "dst", "dst": "src"})


def named_edges(graph, *splits):
    """As (src type, id, relation, dst type, id), each from its src."""
    ids, schema = all_ids(graph), graph.schema
    stored = np.hstack([graph.pairs(split) for split in splits or ("train", "val", "test")])
    edges = ((schema.triplets[place], ids[u], ids[v]) for u, v, place in stored.T)
    return {(edge.src, u, edge.relation, edge.dst, v) for edge, u, v in edges}


def prepared(path, edges, **settings):
    biggae.prepare(edges, path, **settings)
    return Graph.open(path)


def of_each_kind(folder, one_side, two_sides, **split):
    edges, nodes = one_side
    words = sparse.csr_array(np.random.default_rng(0).random((len(nodes), 150)) < 0.05)
    kinds = {
        "dense": (edges, {"nodes": nodes}),
        "sparse": (edges, {"nodes": words}),
        "bare": (edges, {}),
        "weighted": (edges, {"nodes": nodes, "weight": "strength"}),
        "two-sided": (two_sides[0], {"bipartite": True, "dst_nodes": two_sides[1]}),
    }
    return {
        kind: prepared(folder / kind, own, **given, **split) for kind, (own, given) in kinds.items()
    }


def typed_of_each_kind(folder):
    edges, nodes = triples()
    kinds = {
        "directed": {"directed": True, "nodes": nodes, "weight": "strength"},
        "triples": {"directed": True, "relation": "kind"},
        "symmetric": {"relation": "kind", "nodes": nodes},
        "two-sided": {"relation": "kind", "bipartite": True, "time": "at", "weight": "strength"},
    }
    lists = dict.fromkeys(kinds, edges) | {"symmetric": triples(alike=True)[0]}
    return {kind: prepared(folder / kind, lists[kind], **given) for kind, given in kinds.items()}


def restricted_of_each_kind(folder):
    """With --within and --non-edges. The typed one has a mirror and much context too."""
    edges, nodes = communities()
    nodes = nodes.append_column(
        "region", [[f"r{label // 2}" for label in nodes["label"].to_pylist()]]
    )
    typed, views = shop_columns(), np.random.default_rng(1).integers(200, size=(5000, 2))
    typed["user", "views", "page"] = {"src": views[:, 0], "dst": views[:, 1]}
    typed["item", "to", "user"] = {
        "src": typed[BUYS]["dst"][:1500],
        "dst": typed[BUYS]["src"][:1500],
    }
    kinds = {
        "plain": (edges, {"nodes": nodes}),
        "two-sided": (edges, {"bipartite": True, "src_nodes": nodes, "dst_nodes": nodes}),
        "directed": (edges, {"nodes": nodes, "directed": True}),
        "typed": (typed, {"target": "buys"}),
    }
    limits = {"within": "region", "non_edges": NON_EDGES}
    return {
        kind: prepared(folder / kind, own, **given, **limits)
        for kind, (own, given) in kinds.items()
    }


def trainer_for(graph, changes=None, ranks=None, homes=ON_HOST, **flags):
    settings = TrainSettings(**flags)
    shape = with_timing(Shape.of(graph, graph.transform), graph, settings)
    preset = replace(resolve(settings, shape), **changes or {})
    trainer = Trainer(
        graph, preset, ranks, sampler=settings.sampler, homes=homes, encoder=settings.encoder
    )
    initialise(trainer)
    return trainer


def a_hat(graph, hidden=None):
    """Â of the training edges, straight from the stored parquet."""
    table, count = graph.table("train"), graph.num_nodes
    weights = table["weight"].to_numpy() if graph.summary["weighted"] else np.ones(len(table))
    a = np.zeros((count, count))
    a[table["src"], table["dst"]] = weights / weights.mean()
    a += a.T
    if hidden is not None:
        a[hidden[0], hidden[1]] = a[hidden[1], hidden[0]] = 0
    a += np.eye(count)
    return torch.tensor(a / np.sqrt(np.outer(a.sum(1), a.sum(1))), dtype=torch.float32)


def dense(csr, width):
    rows = torch.repeat_interleave(csr.offsets.diff())
    matrix = torch.zeros(len(csr.offsets) - 1, width, device=rows.device)
    return matrix.index_put_((rows, csr.columns.long()), csr.values, accumulate=True)


def all_ids(graph):
    return [node for side in graph.sides for node in graph.ids(side).to_pylist()]


def id_pairs(graph, *splits):
    """Stored edges as sets of the user's ids."""
    ids = all_ids(graph)
    splits = splits or ("train", "val", "test")
    return {frozenset((ids[u], ids[v])) for split in splits for u, v in graph.pairs(split).T}


def feature_matrix(graph, transform=None):
    x = graph.features(transform or graph.transform)
    return x if isinstance(x, np.ndarray) else x.toarray()


def read_embeddings(path):
    table = pq.read_table(path)
    return table["id"].to_pylist(), np.array(table["embedding"].to_pylist())


def auc_of(z, edges, negatives):
    src, dst = np.hstack([edges, negatives])
    return roc_auc_score(np.arange(len(src)) < edges.shape[1], (z[src] * z[dst]).sum(1))


def held_out_mrr(run, weights):
    """Of the test edges' targets, among all nodes that are not known neighbours."""
    graph, table = run.graph, weights.get("table")
    read = None if table is None else partial(Csr.times, dense=table)
    layers = Embeddings(run, "train", shared=(weights, read))
    z, edges = layers.matrix(), graph.pairs("test")
    if graph.schema.has_etypes:
        ranks = FilteredRanks(graph, graph.edges("test"), np.arange(len(z)), both_ends=True)
        return (1 / ranks(layers.scorer(z))).mean()
    scores, rows = (z[edges[0]] @ z.T).numpy(), np.arange(edges.shape[1])
    own = scores[rows, edges[1], None]
    scores[graph.adjacency("all").neighbours(edges[0])] = scores[rows, edges[0]] = -np.inf
    return (1 / (1 + (scores[:, graph.sides[-1].start :] >= own).sum(axis=1))).mean()


def assert_learned(run, encoder=None):
    """The last weights rank unseen edges clearly better than the first, and each has moved.

    Both get one blend, which validation chooses whether or not anything is learned. The start is
    as good as can be on `communities`, so this needs the `learnable` graphs.
    """
    run = Run.open(run, encoder)
    first, last = (run.checkpoints.weights(step) for step in (0, run.progress.step))
    before, after = (held_out_mrr(run, own | {"blend": first["blend"]}) for own in (first, last))
    assert after > before + LEAST_GAIN, (before, after)
    trainer = Trainer(run.graph, run.preset, encoder=run.encoder)
    load_into(trainer.weights(), last)
    trainer.gradients(*next(trainer.batches(0)))
    learned = [name for name, p in trainer.trainable().items() if p.grad is not None]
    for name in [*learned, *{"table"} & last.keys()]:
        assert not last[name].equal(first[name]), name


def embedded_bytes(run, **settings):
    output = Path(f"{run}.parquet")
    biggae.embed(run, output, **settings)
    return output.read_bytes()


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in paths}


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str


def cli(*arguments):
    """The command line, in this process."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
    return Outcome(status, out.getvalue(), err.getvalue())


def refusal(*arguments):
    """The one message of a command that a user's mistake must stop."""
    status, stdout, stderr = cli(*arguments)
    assert (status, stdout, ("\n" + stderr).count("\nerror: ")) == (2, "", 1), stderr
    return stderr.partition("error: ")[2]


def start(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **{"cwd": ROOT} | pipes | options)


def finish(process, status=0):
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.terminate()
    assert status is None or process.returncode == status, stderr[-4000:]
    return Outcome(process.returncode, stdout, stderr)


def torchrun(ranks, *arguments):
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"
    return start(*launcher.split(), ranks, *arguments)


@contextlib.contextmanager
def files_cut_at(size):
    """As on a full disk. Python would keep the cut bytecode of a module that it imports then."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with patch("sys.dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
