"""Batches, negatives and learning on a graph with node types."""

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

import biggae
from biggae.runs.folder import Run
from biggae.sampling import Draws
from tests.back_ends import plain_torch
from tests.helpers import (
    BUYS,
    HAS,
    KNOWS,
    assert_learned,
    dense,
    embedded_bytes,
    finish,
    prepared,
    refusal,
    shop,
    torchrun,
    trainer_for,
    turned,
)

VIEWS = "user", "views", "page"


def random_pairs(rng, count, *sizes):
    return pd.DataFrame(rng.integers(sizes, size=(count, 2)), columns=["src", "dst"])


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """With twenty times as much context as targets, and most of the targets once more."""
    tables = {VIEWS: random_pairs(np.random.default_rng(0), 40_000, 200, 2000)}
    tables["item", "sold to", "user"] = turned(shop()[BUYS][:1500])
    tables[BUYS] = shop()[BUYS]
    return prepared(tmp_path_factory.mktemp("noisy") / "g", tables, target="buys")


def test_it_learns(shop_run):
    assert_learned(shop_run)


def test_the_nodes_preset_learns(shop_graph, tmp_path):
    flags = {"preset": "nodes", "dim": 24, "steps": 60, "lr": 0.002, "patience": 0}
    biggae.train(shop_graph.path, tmp_path / "run", **flags)
    assert_learned(tmp_path / "run")


def test_negatives_are_of_the_type_that_they_stand_in_for(shop_graph):
    batch = trainer_for(shop_graph, {"near_negatives": True}, dim=8).sampler.batch(0)
    edges, negatives = batch.edges, batch.negatives
    ntypes = torch.from_numpy(shop_graph.schema.ntypes_of(edges.seeds.numpy()))
    wanted = ntypes[torch.cat([edges.dst, edges.src])]
    assert set(wanted.tolist()) == {0, 1, 2}
    assert negatives.takes[edges.etypes].equal(wanted[:, None] == ntypes[negatives.rows[0]])
    usable = negatives.near.usable
    assert usable.any() and (ntypes[negatives.near.rows] == wanted)[usable].all()


def test_the_pools_weights_estimate_the_size_of_each_type(shop_graph):
    sampler, schema = trainer_for(shop_graph, dim=8, negatives=32).sampler, shop_graph.schema
    drawn = [sampler.negatives.draw(Draws(torch.tensor(step), 8)) for step in range(200)]
    nodes, weights = (torch.cat([pools[0] for pools in own]) for own in zip(*drawn, strict=True))
    sums = np.bincount(schema.ntypes_of(nodes.numpy()), weights) / len(drawn)
    assert sums == approx(schema.sizes, rel=0.06)


def test_large_context_takes_neither_the_batch_nor_the_neighbours(noisy):
    batch, schema = trainer_for(noisy, dim=8, fanout="10").sampler.batch(0), noisy.schema
    assert schema.is_target(batch.edges.etypes.numpy()).mean() > 0.75
    block = batch.subgraph.blocks[0]
    edges = block.as_edges(block.entries.columns, block.entries.columns)
    of_users = schema.src.holds(batch.edges.seeds[edges.outputs].numpy())
    etypes = edges.etypes[of_users & (edges.etypes < schema.num_etypes).numpy()].numpy()
    assert (schema.edge_type(etypes) == schema.relations.index("views")).mean() < 0.5


def test_neighbours_drawn_by_weight_estimate_the_whole_rows(noisy):
    blocks, nodes = (
        trainer_for(noisy, dim=8).sampler.blocks,
        torch.from_numpy(noisy.schema.src.nodes),
    )

    def rows(fanout, step):
        (block,) = blocks.sample(nodes, [fanout], Draws(torch.tensor(step), 1))
        return dense(block.by_node, noisy.num_nodes)

    whole, mean = rows(-1, 0), sum(rows(30, step) for step in range(150)) / 150
    assert (mean - whole).norm() < 0.25 * whole.norm() < (rows(30, 0) - whole).norm()
    compiled = rows(30, 0)
    with plain_torch():
        torch.testing.assert_close(rows(30, 0), compiled)


def test_a_batch_hides_its_pairs_under_every_edge_type_that_gives_them_away(noisy):
    batch = trainer_for(noisy, dim=8, fanout="-1").sampler.batch(0)
    edges, seen = batch.edges, dense(batch.subgraph.blocks[0].by_node, noisy.num_nodes)
    is_target = noisy.schema.is_target(edges.etypes[: len(edges.src)].numpy())
    src, dst = edges.src[is_target], edges.dst[is_target]
    assert not seen[src, edges.seeds[dst]].any() and not seen[dst, edges.seeds[src]].any()


@pytest.mark.parametrize("decoder", ["dot", "pair"])
def test_a_random_graph_scores_a_half_though_a_copy_and_a_reverse_exist(
    tmp_path, monkeypatch, decoder
):
    monkeypatch.setattr("biggae.rerank.folds.WANTED_EDGES", 300)
    rng = np.random.default_rng(0)
    buys = random_pairs(rng, 4000, 300, 300)
    tables = {
        BUYS: buys,
        HAS: random_pairs(rng, 600, 300, 40),
        ("user", "rates", "item"): buys[:2500],
    }
    tables["item", "sold to", "user"] = turned(buys)
    flags = {"target": "buys", "test": 0.25, "dim": 16, "steps": 30, "decoder": decoder}
    assert biggae.fit(tables, tmp_path / "z", **flags)["test"]["auc"] == approx(0.5, abs=0.045)


def test_it_resumes_to_the_same_bytes(shop_graph, tmp_path):
    for name, steps in [("whole", 8), ("parts", 3), ("parts", 8)]:
        biggae.train(shop_graph.path, tmp_path / name, dim=8, steps=steps, patience=0)
    assert embedded_bytes(tmp_path / "whole") == embedded_bytes(tmp_path / "parts")


def test_two_ranks_learn_with_a_sharded_table(shop_graph, tmp_path):
    flags = "--dim=17", "--steps=60", "--patience=0", "--sampler=torch"
    finish(torchrun(2, "jobs/train_ddp.py", shop_graph.path, "-o", tmp_path / "run", *flags))
    assert_learned(tmp_path / "run")


def test_a_later_graph_may_add_nodes_and_types(shop_run, tmp_path):
    tables = shop() | {("brand", "makes", "item"): turned(shop()[HAS])}
    tables[HAS] = tables[HAS].assign(dst=tables[HAS]["dst"].replace(7, -1))
    later = prepared(tmp_path / "g", tables, target="buys", names="name")
    biggae.train(later.path, tmp_path / "next", init_from=shop_run, steps=1)
    before, now = (Run.open(run).weights() for run in (shop_run, tmp_path / "next"))
    users = [run.schema.src.nodes for run in map(Run.open, (shop_run, tmp_path / "next"))]
    assert users[0][0] != users[1][0]
    assert now["table"][users[1]].allclose(before["table"][users[0]], atol=0.2)


def test_a_relation_must_keep_its_ends(shop_run, tmp_path):
    tables = shop() | {("user", "has", "tag"): shop()[KNOWS]}
    del tables[HAS]
    later = prepared(tmp_path / "g", tables, target="buys")
    assert "'has' has other ends" in refusal(
        "embed", shop_run, "--graph", later.path, "-o", tmp_path / "z"
    )
