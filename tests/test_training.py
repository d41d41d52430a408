import json
import os

import numpy as np
import pytest
import torch
from sklearn.metrics import ndcg_score

import biggae
from biggae.config import TrainSettings
from biggae.graph import Schema
from biggae.kernels import Lookahead
from biggae.metrics.heldout import HeldOut
from biggae.models.presets.base import Shape
from biggae.models.presets.registry import resolve
from biggae.runs.checkpoints import Progress
from biggae.runs.embedding import EmbeddingCache
from biggae.runs.folder import Run
from biggae.sampling.negatives import POOL_WORTH
from biggae.training.loop import count_staleness
from biggae.training.trainer import Trainer
from biggae.training.validation import quality
from tests.helpers import (
    SAMPLERS,
    assert_learned,
    cli,
    communities,
    embedded_bytes,
    finish,
    nearest_neighbours,
    prepared,
    read_embeddings,
    real,
    start,
    trainer_for,
)


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("model", ["gae", "vgae"])
@pytest.mark.parametrize("kind", ["dense", "bare", "weighted", "two-sided"])
def test_every_model_learns(learnable, tmp_path, preset, model, kind):
    biggae.train(learnable[kind].path, tmp_path, preset=preset, model=model, dim=16, steps=100)
    assert_learned(tmp_path)


@pytest.mark.parametrize("fault", ["no step", "noise", "other edges"])
def test_the_check_on_learning_fails_where_nothing_is_learned(
    learnable, tmp_path, monkeypatch, fault
):
    graph, step = learnable["dense"], Trainer.step
    shuffled = np.random.default_rng(0).permutation(graph.num_nodes)[graph.pairs("train")]
    other = prepared(tmp_path / "g", shuffled, nodes=nearest_neighbours()[1], val=0, test=0)
    source = trainer_for(other, dim=16).sampler

    def broken(trainer, batch, on_device, number):
        if fault == "other edges":  # whose loss falls all the same
            return step(trainer, *[source.batch(number)] * 2, number)
        for weight in trainer.trainable().values() if fault == "noise" else ():
            weight.data += 0.01 * torch.randn_like(weight)
        return torch.zeros(())

    monkeypatch.setattr(Trainer, "step", broken)
    biggae.train(graph.path, tmp_path / "run", dim=16, steps=40)
    with pytest.raises(AssertionError, match=r"^\("):
        assert_learned(tmp_path / "run")


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_bfloat16_is_used_and_learns_as_well(graphs, tmp_path, preset):
    losses = []
    for bf16 in (False, True):
        run = tmp_path / str(bf16)
        biggae.train(
            graphs["dense"].path, run, preset=preset, model="vgae", dim=16, steps=20, bf16=bf16
        )
        losses.append(Run.open(run).metrics()[-1]["loss"])
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], rel=0.02)


@pytest.mark.parametrize("dim", [1, 2, 3, 4, 5])
def test_dim_is_the_stored_width(graphs, tmp_path, dim):
    biggae.train(graphs["dense"].path, tmp_path / "run", dim=dim, steps=2)
    biggae.embed(tmp_path / "run", tmp_path / "z.parquet")
    assert read_embeddings(tmp_path / "z.parquet")[1].shape == (200, dim)


def test_the_seed_decides_the_bytes(graphs, tmp_path):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        biggae.train(graphs["dense"].path, tmp_path / name, model="vgae", dim=9, steps=8, seed=seed)
    first, again, other = (embedded_bytes(tmp_path / name) for name in "abc")
    assert first == again != other


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_separate_processes_on_several_threads_give_the_same_bytes(tmp_path, sampler):
    graph = prepared(tmp_path / "g", communities(4000, 60_000)[0], val=0, test=0)
    command = "-m", "biggae", "train", graph.path, "--steps=3", "--dim=8", f"--sampler={sampler}"
    env = os.environ | {"OMP_NUM_THREADS": "4", "OMP_WAIT_POLICY": "passive"}
    runs = [tmp_path / str(number) for number in range(4 if sampler == "dgl" else 2)]
    for job in [start(*command, "-o", run, env=env) for run in runs]:
        finish(job)
    assert len(set(map(embedded_bytes, runs))) == 1


def test_the_default_stops_early_and_embeds_its_best_step(graphs, tmp_path):
    found = biggae.train(graphs["dense"].path, tmp_path / "run", dim=16)
    assert found["kept_step"] < found["steps"] < found["settings"]["step_budget"]
    measured = biggae.evaluate(tmp_path / "run")["val"]
    assert measured["auc"] == pytest.approx(found["validation"]["auc"], abs=1e-3)
    biggae.train(graphs["dense"].path, tmp_path / "short", dim=16, steps=found["kept_step"])
    assert embedded_bytes(tmp_path / "short") == embedded_bytes(tmp_path / "run")


@pytest.mark.parametrize(("kept_step", "budget", "stale"), [(0, 40, 1), (4, 40, 3), (0, 16, 3)])
def test_only_a_timely_climb_back_to_the_start_postpones_the_stop(kept_step, budget, stale):
    progress = Progress(kept_step=kept_step)
    for found in (0.9, 0.8, 0.82, 0.84):
        count_staleness(progress, found, validate_every=4, budget=budget)
        progress.step += 4
    assert progress.stale == stale


def test_a_directed_model_gives_up_some_existence_to_lead_its_start_in_direction():
    def of(auc, direction):
        return quality(auc, direction, 0.2, untrained=(0.92, 0.88), floors=np.zeros(2))

    assert of(0.930, 0.89) > of(0.935, 0.88) > of(0.940, 0.87)
    assert of(0.930, 0.90) > of(0.925, 0.92)  # a lead that is clear buys no more


def plain_shape(edges, ranks=1):
    return Shape(Schema.of({"node": edges // 5}), edges, ranks=ranks)


@pytest.mark.parametrize("edges", [50, 25_000, 910_327, 100_000_000])
def test_the_last_step_of_the_budget_is_validated(edges):
    preset = resolve(TrainSettings(), plain_shape(edges))
    assert preset.validates_at(preset.step_budget)


@pytest.mark.parametrize("edges", [5000, 900_000, 50_000_000])
def test_more_ranks_share_the_budget(edges):
    one, four = (resolve(TrainSettings(), plain_shape(edges, ranks=n)) for n in (1, 4))
    assert four.step_budget * four.batch_size <= 0.3 * one.step_budget * one.batch_size


@pytest.mark.parametrize("kind", ["bare", "two-sided"])
def test_weighted_pools_estimate_a_sum_over_all_nodes(graphs, kind):
    source = trainer_for(graphs[kind], {"negatives": 8, "hub_negatives": 8}, dim=4).sampler
    batches, degrees = map(source.batch, range(300)), graphs[kind].adjacency("train").degrees
    sums = [
        [
            weights.numpy() @ degrees[batch.edges.seeds[pool]] ** 2
            for pool, weights in zip(batch.negatives.rows, batch.negatives.weights, strict=True)
        ]
        for batch in batches
    ]
    expected = [POOL_WORTH * np.mean(degrees[s.start : s.stop] ** 2) for s in graphs[kind].sides]
    assert np.mean(sums, axis=0) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("kind", ["dense", "two-sided"])
def test_validations_ndcg_is_that_of_the_whole_ranking(graphs, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("biggae.metrics.top.SHORTLIST", 200)
    biggae.train(graphs[kind].path, tmp_path, dim=17, steps=4)
    graph, run = graphs[kind], Run.open(tmp_path)
    z, held = EmbeddingCache(run).first_stage("train").z.numpy(), HeldOut.of(graph, "val")
    relevant, seen = np.zeros((2, len(z), len(z)), bool)
    relevant[*held.warm.edges[:2]] = relevant[*held.warm.edges[:2][::-1]] = True
    seen[*graph.pairs("train")] = seen[*graph.pairs("train")[::-1]] = True
    scores = np.where(seen | np.eye(len(z), dtype=bool) | ~seen.any(axis=0), -1e9, z @ z.T)
    queries, others = (
        np.flatnonzero(relevant[: graph.sides[0].stop].any(axis=1)),
        graph.sides[-1].start,
    )
    expected = ndcg_score(relevant[queries, others:], scores[queries, others:], k=20)
    assert run.progress.kept["ndcg"] == pytest.approx(expected, abs=1e-4)


def test_it_says_when_the_last_step_was_not_validated(graphs, tmp_path):
    command = "train", graphs["bare"].path, "-o", tmp_path, "--dim=8", "--batch-size=16"
    every = cli(*command, "--steps=1").stderr.split("make --steps a multiple of ")[1].split()[0]
    assert "not validated" not in cli(*command, "--steps", every).stderr


def test_steps_are_exact_and_the_paper_keeps_the_last(graphs, tmp_path):
    found = biggae.train(graphs["bare"].path, tmp_path, preset="paper", steps=23)
    assert (found["steps"], found["kept_step"]) == (23, 23)


def test_without_validation_edges_the_budget_runs_out(tmp_path):
    found = biggae.fit(communities()[0], tmp_path / "z.parquet", val=0, test=0, dim=8)
    assert found["steps"] == found["kept_step"] == found["settings"]["step_budget"]
    assert json.loads(json.dumps(found))["test"] is None


@pytest.mark.parametrize("threaded", [False, True])
def test_looking_ahead_keeps_the_order_and_passes_errors_on(threaded):
    ahead = Lookahead(lambda step: 6 // (3 - step), 0, threaded)
    assert ahead.peek() == 2
    assert [next(ahead) for _ in range(3)] == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(ahead)
    ahead.close()


@pytest.mark.parametrize(("preset", "floor"), [("paper", 0.89), ("default", 0.955)])
def test_cora(tmp_path, preset, floor):
    edges, nodes = real("cora/edges.parquet"), real("cora/nodes.parquet")
    found = biggae.fit(edges, tmp_path / "z.parquet", nodes=nodes, preset=preset)
    assert found["test"]["auc"] > max(floor, found["baselines"]["untrained"]["auc"] + 0.015)
    assert found["labels"]["probe_accuracy"] > 0.7
