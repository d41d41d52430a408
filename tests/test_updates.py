"""Graphs that change: embed --graph, and train --init-from."""

import numpy as np
import pyarrow.compute as pc
import pytest

import biggae
from biggae.runs.folder import Run
from tests.helpers import communities, embedded_bytes, id_pairs, prepared, read_embeddings, refusal


def before_and_after(folder, featured):
    """A graph without its first 20 nodes, so that every number shifts, and the whole graph."""
    edges, nodes = communities(rows=2000)
    old_edges = edges.filter((pc.field("src") >= 20) & (pc.field("dst") >= 20))
    return (
        prepared(folder / "old", old_edges, nodes=nodes[20:] if featured else None),
        prepared(folder / "new", edges, nodes=nodes if featured else None, split_seed=1),
    )


@pytest.mark.parametrize("featured", [False, True])
@pytest.mark.parametrize("preset", ["default", "nodes", "paper"])
def test_new_nodes_land_in_their_community(tmp_path, featured, preset):
    old, new = before_and_after(tmp_path, featured)
    run = tmp_path / "run"
    biggae.train(old.path, run, preset=preset, dim=16, steps=100)
    assert embedded_bytes(run, graph=old.path) == embedded_bytes(run)
    biggae.embed(run, tmp_path / "z.parquet", graph=new.path)
    ids, z = read_embeddings(tmp_path / "z.parquet")
    assert ids == list(range(200))
    best = 20 + (z[:20] @ z[20:].T).argmax(axis=1)
    assert np.mean(best % 8 == np.arange(20) % 8) >= 0.75


def test_init_from_carries_rows_by_id_and_leaves_out_what_was_trained_on(tmp_path):
    old, new = before_and_after(tmp_path, featured=False)
    first, second, third = (tmp_path / name for name in ("first", "second", "third"))
    kept = biggae.train(old.path, first, dim=16, steps=20)["kept_step"]
    biggae.train(new.path, second, init_from=first, steps=5)
    carried = Run.open(second).checkpoints.weights(0)["table"]
    assert carried[20:].equal(Run.open(first).checkpoints.weights(kept)["table"])

    leaked = id_pairs(new, "test") & id_pairs(old, "train")
    found = biggae.evaluate(second)
    assert found["test_edges_left_out"] == len(leaked) > 50
    assert found["test"]["edges"] == new.summary["test_edges"] - len(leaked)
    biggae.train(new.path, third, init_from=second, steps=0)
    assert biggae.evaluate(third)["test_edges_left_out"] == len(leaked)


def test_a_run_that_does_not_fit_the_graph_is_refused(graphs, runs, tmp_path):
    bare, out = graphs["bare"].path, tmp_path / "out"
    assert "feature column" in refusal("embed", runs["dense"], "-o", out, "--graph", bare)
    assert "bipartite" in refusal("train", bare, "-o", out, "--init-from", runs["two-sided"])
    assert "--dim" in refusal("train", bare, "-o", out, "--init-from", runs["bare"], "--dim=3")
    assert not out.exists()
