"""`--within` and `--non-edges`."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import biggae
from biggae.models.encoders.base import as_parts
from tests.helpers import (
    BUYS,
    NON_EDGES,
    all_ids,
    communities,
    prepared,
    refusal,
    shop,
    trainer_for,
)

EDGES, NODES = (table.to_pandas() for table in communities())
NODES["region"] = [f"r{label // 2}" for label in NODES["label"]]


@pytest.fixture(params=["plain", "two-sided", "directed", "typed"])
def graph(request, restricted_graphs):
    return restricted_graphs[request.param]


def regions(graph):
    """From the stored node tables. Tags have none."""
    tables = (graph.columns(ntype).to_pandas() for ntype in graph.node_types)
    return pd.concat(tables)["region"].to_numpy()


def test_held_out_edges_and_their_negatives_stay_within_a_group(graph):
    region = regions(graph)
    for name in ("val", "test", "val_negatives", "test_negatives"):
        src, dst = graph.pairs(name)[:2]
        assert len(src) > 20 and (region[src] == region[dst]).all()
    src, dst = graph.pairs("train")[:2]
    assert (region[src] != region[dst]).any()


@pytest.mark.parametrize("preset", ["default", "nodes", "paper"])
def test_the_loss_ignores_a_negative_of_another_group(graph, preset):
    if preset == "paper" and graph.schema.has_etypes:
        pytest.skip("the paper's preset has no edge types")
    trainer = trainer_for(graph, dim=8, batch_size=1, preset=preset, model="gae")
    of_node, decoder = regions(graph), trainer.model.decoder
    for step in range(8):
        batch = trainer.sampler.batch(step)
        region, ends = of_node[batch.edges.seeds], torch.cat([*batch.edges])
        if not pd.isna(region[ends]).any():
            break
    with patch.object(decoder, "loss", wraps=decoder.loss) as loss:
        trainer.gradients(batch, batch)
    z = [part.detach().requires_grad_() for part in as_parts(loss.call_args.args[0])]
    loss = decoder.loss(z if z[1:] else z[0], batch.edges, batch.negatives, None)
    moved = torch.cat(torch.autograd.grad(loss, z, materialize_grads=True), 1).any(dim=1).numpy()
    assert moved.sum() > 2 and set(region[moved]) <= set(region[ends])


def test_each_end_meets_one_of_its_non_edges(graph):
    batch, schema = trainer_for(graph, dim=8).sampler.batch(0), graph.schema
    seeds, near = batch.edges.seeds.numpy(), batch.negatives.near
    ends = seeds[torch.cat([*batch.edges])], seeds[near.rows[-1]], batch.edges.etypes.numpy()
    met = schema.forward(np.stack(ends)[:, near.usable[-1]])
    assert met.shape[1] > 20
    assert np.isin(schema.pack(schema.stored(met)), schema.pack(graph.pairs("non_edges"))).all()


def test_answers_are_all_of_the_group_but_for_edges_and_non_edges(graph, tmp_path):
    biggae.train(graph.path, tmp_path / "run", dim=8, steps=2)
    biggae.export(tmp_path / "run", tmp_path / "model")
    tables = [shop()["user"], shop()["item"]] if graph.schema.has_ntypes else [NODES] * 2
    pairs = pd.merge(*(table[["id", "region"]] for table in tables), on="region")
    barred = pd.concat(
        [shop()[BUYS] if graph.schema.has_ntypes else EDGES, pd.DataFrame(NON_EDGES)]
    )
    expected = set(zip(pairs["id_x"], pairs["id_y"], strict=True))
    expected -= set(zip(barred["src"], barred["dst"], strict=True))
    if graph.schema.src == graph.schema.dst:
        expected = {
            (u, v) for u, v in expected if u != v and (graph.schema.directed or (v, u) in expected)
        }
    for name in ("run", "model"):
        model = biggae.load(tmp_path / name)
        found = model.recommend(top=200).to_pydict()
        assert set(zip(found["src"], found["dst"], strict=True)) == expected
    for found in (model.recommend(overall=50).to_pydict(), model.match().to_pydict()):
        assert set(zip(found["src"], found["dst"], strict=True)) <= expected


def test_training_learns_what_only_the_non_edges_tell(tmp_path):
    """Edges ignore the sign of a feature, but no known non-edge joins two of one sign."""
    sign = np.arange(200) // 8 % 2
    nodes, pairs = NODES[["id", "features"]].assign(sign=sign * 2.0 - 1), []
    for seed in (1, 2):
        pairs.append(communities(rows=3000, seed=seed)[0].to_pandas()[["src", "dst"]])
    known, unseen = (sign[own["src"]] != sign[own["dst"]] for own in pairs)
    aucs = []
    for name, given in {"without": None, "with": pairs[0][known]}.items():
        biggae.fit(EDGES, tmp_path / name, nodes=nodes, non_edges=given, dim=16, steps=100, val=0)
        scores = biggae.load(tmp_path / f"{name}.run").score(pairs[1])["score"].to_numpy()
        aucs.append(roc_auc_score(~unseen, scores))
    assert aucs[1] > aucs[0] + 0.05


def test_a_node_without_a_group_is_refused(tmp_path):
    EDGES.to_csv(tmp_path / "e.csv", index=False)
    nodes = NODES[["id", "region"]]
    blank = nodes.assign(region=nodes["region"].mask(nodes["id"] == 0))
    for table, said in [(nodes[1:], "lacks 1, such as 0"), (blank, "line 2, column 'region'")]:
        table.to_csv(tmp_path / "n.csv", index=False)
        flags = "--nodes", tmp_path / "n.csv", "--within=region", "-o", tmp_path / "g"
        assert said in refusal("prepare", tmp_path / "e.csv", *flags)


def test_a_non_edge_makes_no_node(tmp_path, capsys):
    graph = prepared(
        tmp_path / "g", [(1, 2), (2, 3)], non_edges=[("1", "3"), ("1", "x")], val=0, test=0
    )
    assert all_ids(graph) == [1, 2, 3] and graph.pairs("non_edges").tolist() == [[0], [2]]
    assert "1 of the --non-edges" in capsys.readouterr().err
