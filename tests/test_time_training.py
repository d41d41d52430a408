"""Training in the order of time: what a row sees, what validation chooses, and what never leaks."""

import numpy as np
import pandas as pd
import pytest
import torch

import biggae
from biggae.graph import Recency, ticks_of
from biggae.graph.recency import LASTING_SHARE
from biggae.kernels import WholeGraph
from biggae.runs.embedding import EmbeddingCache
from biggae.runs.folder import Run
from biggae.training.timing import choose_timing
from tests.helpers import cli, dense, embedded_bytes, finish, prepared, torchrun, trainer_for
from tests.logs import KINDS, clicks, recency_row

SIDES = {"bipartite": True, "time": "at"}
WITH_ONE_ETYPE = KINDS[:3]


def shuffled(log):
    return log | {"at": np.random.default_rng(0).permutation(log["at"])}


@pytest.mark.parametrize("decay", [0, 0.5, 1.5])
@pytest.mark.parametrize("kind", WITH_ONE_ETYPE)
def test_answers_weigh_all_events_by_their_recency(timed_graphs, kind, decay):
    graph = timed_graphs[kind]
    recency = Recency(decay, 0, (16, 3, 0 if graph.repeats else 5))
    whole = WholeGraph(graph.seen_with(recency).adjacency("all").propagating())
    for node in range(0, graph.num_nodes, 37):
        row = dense(whole.chunk(slice(node, node + 2)).entries, graph.num_nodes)[0]
        expected = recency_row(graph, recency, node, splits=("train", "val", "test"))
        np.testing.assert_allclose(row, expected, rtol=1e-5)


@pytest.mark.parametrize("kind", [*WITH_ONE_ETYPE, "directed, repeats"])
def test_each_end_of_a_training_edge_sees_the_earlier_events_and_no_other(timed_graphs, kind):
    graph, changes = timed_graphs[kind], {"smoothing": 0}
    trainer = trainer_for(graph, changes, dim=16, batch_size=40, fanout="-1")
    batch, recency = trainer.sampler.batch(3), trainer.preset.recency
    rows = dense(batch.subgraph.blocks[0].by_node, graph.num_nodes).numpy()
    stored, times = graph.pairs("train")[:2], graph.times("train")
    for ends in np.stack([*batch.edges], axis=1):
        nodes = batch.edges.seeds.numpy()[ends]
        its_times = times[(np.sort(stored, axis=0) == np.sort(nodes)[:, None]).all(axis=0)]
        assert any(
            np.allclose(rows[ends], [recency_row(graph, recency, n, t) for n in nodes], 1e-4)
            for t in its_times
        )


@pytest.mark.parametrize("decay", [0.0, 1.0])
def test_a_few_events_stand_for_a_long_past_without_bias(timed_graphs, decay):
    graph, changes = timed_graphs["two-sided, repeats"], {"smoothing": 0, "decay": decay}
    trainer, draws = trainer_for(graph, changes, dim=8), 4000
    nodes, ticks = torch.full((draws,), 7), torch.from_numpy(ticks_of(np.full(draws, 19.0)))
    block = trainer.sampler._events.block(nodes, ticks, 4, torch.tensor(5), False, False)
    expected = recency_row(graph, trainer.preset.recency, 7, before=19)
    assert block.entries.offsets.diff().max() == 5 < np.count_nonzero(expected)
    np.testing.assert_allclose(dense(block.entries, len(expected)).mean(0), expected, rtol=0.12)


def test_a_trend_is_the_recent_degree_over_the_whole_one(timed_graphs):
    graph = timed_graphs["two-sided"]
    ends, times = graph.pairs("train").ravel(), np.tile(graph.times("train"), 2)
    fading = 0.5 ** ((times[:, None] < times).mean(axis=1) / 0.1)
    degrees, recent = (
        np.bincount(ends, w, graph.num_nodes) for w in (None, fading / fading.mean())
    )
    expected = (LASTING_SHARE * degrees + (1 - LASTING_SHARE) * recent + 1) / (degrees + 1)
    found = graph.seen_with(Recency(half_life=0.1)).adjacency("train").trends
    np.testing.assert_allclose(np.exp(found), expected, rtol=1e-4)


@pytest.mark.parametrize("held_out", [{}, {"val": 0, "test": 0}, {"split_by": "source"}])
@pytest.mark.parametrize("repeats", [False, True])
def test_validation_chooses_a_decay_and_none_for_shuffled_times(tmp_path, repeats, held_out):
    log, flags = clicks(users=1200, again=0.4 * repeats), SIDES | {"repeats": repeats} | held_out
    assert choose_timing(prepared(tmp_path / "a", log, **flags)).decay >= 0.5
    if not repeats:  # a pair counts by its first time, which for a frequent one is early
        log = pd.DataFrame(log).drop_duplicates(["src", "dst"]).to_dict("list")
    assert choose_timing(prepared(tmp_path / "b", shuffled(log), **flags)) == (0, 0)


def test_fashion_is_found_where_order_tells_nothing_else(tmp_path):
    rng, times = np.random.default_rng(0), np.arange(20_000)
    in_fashion = (times // 40 + rng.integers(60, size=len(times))) % 300
    log = {"src": rng.integers(20_000, size=len(times)), "dst": in_fashion, "at": times}
    assert choose_timing(prepared(tmp_path / "g", log, **SIDES)).half_life > 0
    biggae.train(tmp_path / "g", tmp_path / "run", dim=8, steps=0)
    model = biggae.load(tmp_path / "run")
    for ids, unknown in ((log["src"][:50], "error"), ([-1], "popular")):
        answers = model.recommend(ids, top=5, unknown=unknown)["dst"].to_numpy()
        assert np.isin(answers, in_fashion[-1500:]).mean() > 0.9


def test_times_that_tell_nothing_train_the_model_of_a_graph_without_them(tmp_path):
    log = pd.DataFrame(shuffled(clicks())).drop_duplicates(["src", "dst"])
    log = log.assign(at=np.random.default_rng(1).permutation(len(log)))
    for name, time in {"timed": "at", "plain": None}.items():
        prepared(tmp_path / f"{name}.graph", log, bipartite=True, time=time, val=0, test=0)
        said = cli("train", tmp_path / f"{name}.graph", "-o", tmp_path / name, "--steps=5").stderr
        assert ("no use for the order" in said) == bool(time)
    timed, plain = (biggae.load(tmp_path / name).z for name in ("timed", "plain"))
    assert timed.equal(plain)


def next_mrr(run, following):
    lists = biggae.load(run).recommend(following.src.to_numpy(), top=20).to_pandas()
    return (1 / lists.merge(following, on=["src", "dst"])["rank"]).sum() / len(following)


def test_time_and_training_each_help_to_find_the_next_item(tmp_path):
    log = pd.DataFrame(clicks(users=1500, items=600)).drop_duplicates(["src", "dst"])
    following = log.groupby("src").tail(1)
    past, found = log.drop(following.index).to_dict("list"), {}
    for name, lr in {"time": None, "untrained": 0}.items():
        prepared(tmp_path / f"{name}.graph", past, split_by="source", **SIDES)
        biggae.train(tmp_path / f"{name}.graph", tmp_path / name, dim=32, steps=60, lr=lr)
        found[name] = next_mrr(tmp_path / name, following)
    prepared(tmp_path / "graph", shuffled(past), split_by="source", **SIDES)
    biggae.train(tmp_path / "graph", tmp_path / "shuffled", dim=32, steps=60)
    assert found["time"] > 1.15 * found["untrained"], found
    assert found["time"] > 1.5 * next_mrr(tmp_path / "shuffled", following), found


@pytest.mark.parametrize("flags", [{"bipartite": True}, {"directed": True}])
@pytest.mark.parametrize("decoder", ["dot", "pair"])
def test_random_events_cannot_be_predicted(tmp_path, flags, decoder, monkeypatch):
    monkeypatch.setattr("biggae.rerank.folds.WANTED_EDGES", 1000)
    src, dst = np.random.default_rng(1).integers(1200, size=(2, 9000))
    log = {"src": src, "dst": dst, "at": np.arange(9000)}
    prepared(tmp_path / "g", log, time="at", repeats=True, **flags)
    biggae.train(tmp_path / "g", tmp_path / "run", dim=16, steps=20, patience=0, decoder=decoder)
    found = biggae.evaluate(tmp_path / "run")
    assert abs(found["val"]["auc"] - 0.5) < 0.06 and abs(found["test"]["auc"] - 0.5) < 0.045
    assert found["test"]["mrr@20_next"] < 0.015


def test_other_test_edges_change_nothing_that_they_are_judged_with(tmp_path):
    log, runs = pd.DataFrame(clicks(again=0.4)), []
    for name, dst in {"a": log.dst[3800:], "b": log.dst[3800:].to_numpy()[::-1]}.items():
        splits = {"val_edges": log[3400:3800], "test_edges": log[3800:].assign(dst=dst)}
        splits["val_negatives"] = log[:400].assign(dst=(log.dst[:400] + 120) % 240)
        prepared(tmp_path / f"{name}.graph", log[:3400], repeats=True, **SIDES, **splits)
        biggae.train(tmp_path / f"{name}.graph", tmp_path / name, dim=16, steps=12)
        runs.append(EmbeddingCache(Run.open(tmp_path / name)))
    assert torch.equal(*(cache.before_test().first_stage("train").z for cache in runs))
    assert not torch.equal(*(cache.first_stage("all").z for cache in runs))


def test_answers_learn_the_held_out_edges_once_and_again_if_that_is_lost(timed_graphs, tmp_path):
    graph, run = timed_graphs["two-sided, repeats"], tmp_path / "run"
    command = "train", graph.path, "-o", run, "--dim=16", "--steps=8"
    assert "held-out edges too" in cli(*command).stderr
    opened, expected = Run.open(run), embedded_bytes(run)
    kept, latest = (opened.weights(opened.answering(e))["table"] for e in ("train", "all"))
    assert not kept.equal(latest)
    assert "held-out edges too" not in cli(*command).stderr
    (run / "checkpoints/latest.safetensors").unlink()
    assert "training command again" in cli("embed", run, "-o", tmp_path / "z.parquet").stderr
    cli(*command)
    assert embedded_bytes(run) == expected


def test_a_run_that_is_taken_further_equals_one_long_run(timed_graphs, tmp_path):
    graph, flags = timed_graphs["directed, repeats"], {"dim": 17, "patience": 0, "model": "vgae"}
    for name, steps in [("long", 9), ("resumed", 4), ("resumed", 9)]:
        biggae.train(graph.path, tmp_path / name, steps=steps, **flags)
    assert embedded_bytes(tmp_path / "long") == embedded_bytes(tmp_path / "resumed")


def test_two_ranks_train_in_order_and_update(tmp_path):
    log, at = pd.DataFrame(clicks(again=0.4)), tmp_path.joinpath
    prepared(at("g0"), log[:4000], repeats=True, **SIDES)
    prepared(at("g1"), log[4000:], append_to=at("g0"))
    job = 2, "jobs/train_ddp.py"
    finish(torchrun(*job, at("g0"), "-o", at("r0"), "--dim=16", "--steps=20"))
    finish(torchrun(*job, at("g1"), "-o", at("r1"), "--init-from", at("r0")))
    first, second = Run.open(at("r0")), Run.open(at("r1"))
    assert second.weights("0")["table"].equal(first.weights("latest")["table"])
    assert 0.4 < second.manifest["moved"]["kept"] < 1 and second.space == first.space
    at("seen.csv").write_text("src,dst\nx,3\ny,4\n")
    asking = "--id=3", "--id=9999", "--id=y", "--unknown=popular", "--exclude", at("seen.csv")
    finish(torchrun(2, "-m", "biggae", "recommend", at("r1"), "-o", at("links"), *asking))
    assert pd.read_parquet(at("links")).src.value_counts().to_dict() == {
        "3": 10,
        "9999": 10,
        "y": 10,
    }
