"""The path that a GPU takes, on a stand-in that notices a tensor in the wrong place."""

import re
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import biggae
from biggae.config import TrainSettings
from biggae.kernels import CPU, choose_device
from biggae.runs.folder import Run
from biggae.sampling import import_dgl
from biggae.training.sizing import Needs
from biggae.training.train import train_run
from tests.helpers import needs_dgl, read_embeddings, refusal, trainer_for
from tests.stand_in import DEVICE, THERE, noting, same_noise_in_each_row, standing_in

ROOMS = {"all on the host": 0, "the table there": 1000, "all there": 2**40}
in_each_room = pytest.mark.parametrize("room", ROOMS)


@contextmanager
def with_room(room):
    needs = Needs(table=10, spare=10, step=10, validation=10, mapped=2**20, padding=10)
    with patch.object(Needs, "of", return_value=needs), standing_in(ROOMS[room]):
        yield


def test_the_stand_in_refuses_what_a_gpu_refuses():
    with standing_in(0):
        there = torch.ones(3, device=DEVICE)
        assert (there + torch.ones(3).to(DEVICE)).cpu().tolist() == [2, 2, 2]
        with pytest.raises(RuntimeError, match="two devices"):
            there + torch.ones(3)
        with pytest.raises((RuntimeError, TypeError)):
            there.numpy()


@in_each_room
@pytest.mark.parametrize(
    ("kind", "preset"),
    [
        ("weighted", "default"),
        ("sparse", "default"),
        ("two-sided", "default"),
        ("dense", "paper"),
        ("bare", "paper"),
    ],
)
def test_training_there_equals_training_here(graphs, tmp_path, kind, preset, room):
    def train(name, steps):
        settings = TrainSettings(preset=preset, model="vgae", dim=9, sampler="torch", steps=steps)
        changes = {"hub_negatives": 8} if preset == "default" else {}
        train_run(graphs[kind], tmp_path / name, settings, changes=changes)

    with same_noise_in_each_row():
        train("here", 4)
        with with_room(room):
            train("there", 2)
            train("there", 4)
    here, there = (Run.open(tmp_path / name).checkpoints for name in ("here", "there"))
    assert_close(there.weights(4), here.weights(4), atol=1e-4, rtol=1e-3)
    with pytest.raises(AssertionError):
        assert_close(there.weights(4), there.weights(0), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["sparse", "two-sided", "weighted pair"])
def test_answers_there_equal_answers_here(runs, tmp_path, name):
    def answers():
        biggae.embed(runs[name], tmp_path / "z.parquet")
        model = biggae.load(runs[name])
        links = model.recommend(top=3)
        return model, read_embeddings(tmp_path / "z.parquet")[1], links["score"].to_numpy().copy()

    _, *here = answers()
    with standing_in(2**40):
        model, *there = answers()
        assert model.scorer.first_stage.device == DEVICE
        assert "pair" not in name or model.scorer.ranker.scale.device == DEVICE
    assert_close(there, here, atol=1e-3, rtol=1e-3)


def test_a_device_without_room_is_passed_over_unless_it_was_named(runs):
    with standing_in(0):
        assert biggae.load(runs["bare"]).scorer.device.type == "cpu"
        with pytest.raises(biggae.UserError, match="give --device cpu"):
            biggae.load(runs["bare"], device="cuda")


def test_auto_takes_gpus_only_if_each_rank_can_have_one(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    for ranks, expected in (("2", "cuda:1"), ("3", "cpu")):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
        assert str(choose_device("auto")) == expected


def test_asking_for_a_missing_triton_is_refused_before_training(graphs, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("BIGGAE_TRITON", "1")
    assert "needs Triton" in refusal("train", graphs["bare"].path, "-o", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@needs_dgl
def test_an_encoder_stays_on_the_host_if_dgl_has_no_cuda(graphs, tmp_path):
    if import_dgl().ndarray.gpu().exist:
        pytest.skip("this DGL has CUDA")
    own = {"encoder": "examples.graphsage:Sage"}
    with standing_in(2**40):
        with pytest.raises(biggae.UserError, match="built with CUDA"):
            biggae.train(graphs["dense"].path, tmp_path / "run", device="cuda", **own)
        assert not (tmp_path / "run").exists()
        biggae.train(graphs["dense"].path, tmp_path / "run", steps=2, **own)
        assert biggae.load(tmp_path / "run", **own).scorer.device == CPU


@in_each_room
def test_edges_with_types_there_and_here(typed_graphs, tmp_path, room):
    def answers(name):
        settings = TrainSettings(dim=9, sampler="torch", steps=3)
        counts = dict.fromkeys(["negatives", "hub_negatives", "etype_negatives"], 8)
        train_run(
            typed_graphs["triples"], tmp_path / name, settings, changes=counts | {"smoothing": 2}
        )
        links = biggae.load(tmp_path / name).recommend(top=3, relation="treats")
        return Run.open(tmp_path / name).checkpoints.weights(3), links["score"].to_numpy().copy()

    here = answers("here")
    with with_room(room):
        there = answers("there")
    assert_close(there, here, atol=2e-3, rtol=1e-2)


@in_each_room
def test_train_says_what_lies_where(graphs, tmp_path, capsys, monkeypatch, room):
    with with_room(room):
        monkeypatch.setenv("BIGGAE_CUDA_GRAPH", "1")
        biggae.train(graphs["bare"].path, tmp_path, steps=4, dim=4)
        monkeypatch.undo()
    said, fits = capsys.readouterr().err, room == "all there"
    graph, table = ("GPU" if there else "host" for there in (fits, ROOMS[room]))
    assert f"the graph is on the {graph}, and the table on the {table}" in said
    assert ("pinned memory" in said) == ("no CUDA graph" in said) == (not fits)
    assert ("each step is one CUDA graph" in said) == fits


@pytest.mark.parametrize("kind", ["dense", "two-sided", "directed", "triples"])
def test_validation_multiplies_there_and_gives_the_same_figures(graphs, typed_graphs, kind):
    graph = (typed_graphs | graphs)[kind]
    here = trainer_for(graph, {"smoothing": 2}, dim=129)
    expected = here.validate(here.model, here.table)
    with standing_in(2**40):
        there = trainer_for(graph, {"smoothing": 2}, dim=129, **THERE)
        with noting() as ledger:
            found = there.validate(there.model, there.table)
    assert_close(found.figures, expected.figures, atol=1e-3, rtol=0)
    launched = [name for name, _ in ledger.launches]
    assert {"mm", "topk", "gt"} <= {*launched}
    # No matrix of vectors, whose width is 64 or 128, comes to the host.
    assert not [
        x for x in ledger.launches if x[0] == "_to_copy" and re.search(r"\d\d, (64|128)\]", x[1])
    ]
