"""Checkpoints, and what happens to one process when things go wrong."""

import shutil
import signal
import time
from pathlib import Path

import pytest

import biggae
from biggae.runs.folder import Run
from tests.helpers import (
    cli,
    communities,
    embedded_bytes,
    files_cut_at,
    files_in,
    finish,
    refusal,
    start,
)


def history(run):
    return [row | {"seconds": 0} for row in Run.open(run).metrics()]


def wait_for_checkpoints(run, process):
    while len(list(run.glob("checkpoints/state-*"))) < 2:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


@pytest.mark.parametrize("preset", ["default", "nodes", "paper"])
@pytest.mark.parametrize("kind", ["dense", "bare"])
def test_more_steps_give_the_bytes_of_one_long_run(graphs, tmp_path, preset, kind):
    flags = {"preset": preset, "model": "vgae", "dim": 9}
    biggae.train(graphs[kind].path, tmp_path / "whole", steps=40, **flags)
    for steps in (0, 7, 23, 40):
        biggae.train(graphs[kind].path, tmp_path / "parts", steps=steps, **flags)
    assert embedded_bytes(tmp_path / "parts") == embedded_bytes(tmp_path / "whole")
    assert history(tmp_path / "parts") == history(tmp_path / "whole")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_stopped_job_resumes_to_the_same_bytes(graphs, tmp_path, stop):
    run, command = tmp_path / "run", ["train", graphs["bare"].path, "--preset=paper"]
    job = start("-m", "biggae", *command, "-o", run, "--steps=1000000", "--checkpoint-every=7")
    try:
        wait_for_checkpoints(run, job)
        job.send_signal(signal.SIGSTOP)
        assert "another job is training" in refusal(*command, "-o", run)
    finally:
        job.send_signal(stop)
        job.send_signal(signal.SIGCONT)
    stopped = finish(job, -stop if stop == signal.SIGKILL else 128 + stop)
    reached = Run.open(run).checkpoints.steps()[0]
    assert stop == signal.SIGKILL or f"stopped at step {reached:,}" in stopped.stderr
    command += ["--steps", reached + 30]
    assert f"resuming from step {reached:,}" in cli(*command, "-o", run).stderr
    cli(*command, "-o", tmp_path / "whole")
    assert embedded_bytes(run) == embedded_bytes(tmp_path / "whole")
    assert history(run) == history(tmp_path / "whole")


def test_a_finished_run_says_so_and_other_settings_are_refused_by_name(graphs, tmp_path):
    command = "train", graphs["bare"].path, "-o", tmp_path, "--dim=8", "--steps=5"
    cli(*command)
    before = files_in(tmp_path)
    again = cli(*command)
    assert again.status == 0 and "already finished" in again.stderr
    assert "--lr" in refusal(*command, "--lr=0.5")
    assert "--steps 2" in refusal(*command, "--steps=2")
    assert "another graph" in refusal("train", graphs["dense"].path, *command[2:])
    assert files_in(tmp_path) == before
    assert cli(*command, "--lr=0.5", "--overwrite").status == 0


@pytest.mark.parametrize("kind", ["weights", "state"])
@pytest.mark.parametrize("damage", [lambda b: b[:100], lambda b: b[:-1] + bytes([b[-1] ^ 1])])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(graphs, tmp_path, kind, damage):
    run = tmp_path / "run"
    command = "train", graphs["bare"].path, "-o", run, "--preset=paper", "--steps=30"
    cli(*command, "--checkpoint-every=10")
    expected, newest = embedded_bytes(run), run / f"checkpoints/{kind}-00000030.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    said = cli(*command).stderr
    assert f"warning: {newest}" in said and "resuming from step 20" in said
    assert embedded_bytes(run) == expected


def test_it_keeps_the_last_two_the_best_and_the_untrained(graphs, tmp_path):
    best = biggae.train(graphs["dense"].path, tmp_path, dim=9, steps=90, checkpoint_every=10)
    assert Run.open(tmp_path).checkpoints.steps() == [90, 80]
    stored = {int(path.stem[-8:]) for path in tmp_path.glob("checkpoints/weights-*")}
    assert {0, best["kept_step"], 80, 90} <= stored and len(stored) <= 5


def test_a_run_and_its_graph_move_together(tmp_path):
    biggae.prepare(communities()[0], tmp_path / "old/graph")
    biggae.train(tmp_path / "old/graph", tmp_path / "old/run", dim=8, steps=5)
    expected = embedded_bytes(tmp_path / "old/run")
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert embedded_bytes(tmp_path / "new/run") == expected
    biggae.prepare(communities(seed=1)[0], tmp_path / "new/graph", overwrite=True)
    assert "has changed" in refusal("evaluate", tmp_path / "new/run")


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(graphs, tmp_path):
    found = cli(
        "train", graphs["dense"].path, "-o", tmp_path / "run", "--preset=paper", "--lr=1e30"
    )
    assert found.status == 1 and "not finite" in found.stderr
    assert biggae.embed(tmp_path / "run", tmp_path / "z.parquet")["rows"] == 200


@pytest.mark.parametrize(
    "command",
    [
        "prepare data/edges.parquet -o graph --overwrite --val=0.2",
        "train graph -o run --dim=16 --steps=10",
        "embed run -o z.parquet --edges=train",
        "recommend run -o z.parquet --overwrite",
        "report run -o z.parquet --overwrite",
    ],
)
def test_a_full_disk_leaves_the_earlier_output_whole(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    biggae.dataset("synthetic", "data", nodes=200)
    biggae.prepare("data/edges.parquet", "graph")
    biggae.train("graph", "run", dim=16, steps=5)
    biggae.embed("run", "z.parquet")
    before = files_in(tmp_path)
    with files_cut_at(4000):
        found = cli(*command.split())
    assert found.status == 1 and "File too large" in found.stderr
    after = files_in(tmp_path)
    assert after.keys() == before.keys()
    assert all(after[path] == before[path] for path in before if path.name != "metrics.jsonl")


def spoil(path):
    path.write_bytes(path.read_bytes()[:-1])


def test_a_lost_best_step_costs_no_later_checkpoint(learnable, tmp_path):
    run = tmp_path / "run"
    command = "train", learnable["bare"].path, "-o", run, "--dim=8", "--checkpoint-every=1"
    cli(*command, "--steps=19")
    best = Run.open(run).progress.kept_step
    assert 0 < best < 18
    spoil(run / f"checkpoints/weights-{best:08}.safetensors")
    assert "run the training command again" in refusal("embed", run, "-o", tmp_path / "z")
    said = cli(*command, "--steps=19").stderr
    assert f"the best step, {best}, is lost, so step 19 takes its place" in said
    assert not list(run.glob("checkpoints/*set-aside*")) and Run.open(run).progress.kept_step == 19
    assert biggae.evaluate(run)["val"]["auc"] == pytest.approx(
        Run.open(run).progress.kept["auc"], abs=0.01
    )
    assert "resuming from step 19" in cli(*command, "--steps=20").stderr


def test_a_start_from_nothing_is_announced(graphs, tmp_path):
    command = "train", graphs["bare"].path, "-o", tmp_path, "--dim=8", "--steps=3"
    cli(*command)
    for path in tmp_path.glob("checkpoints/state-*"):
        spoil(path)
    assert "starting again from step 0" in cli(*command).stderr


@pytest.mark.parametrize("damage", [spoil, Path.unlink])
def test_training_again_brings_step_0_back(graphs, tmp_path, damage):
    command = "train", graphs["dense"].path, "-o", tmp_path, "--dim=8", "--steps=9"
    cli(*command, "--checkpoint-every=4")
    before = files_in(tmp_path / "checkpoints").keys(), biggae.evaluate(tmp_path)
    damage(tmp_path / "checkpoints/weights-00000000.safetensors")
    assert "run the training command again" in refusal("evaluate", tmp_path)
    assert "step 0 again" in cli(*command).stderr
    assert (files_in(tmp_path / "checkpoints").keys(), biggae.evaluate(tmp_path)) == before


def test_training_again_mends_a_run_whose_carried_parts_are_damaged(runs, tmp_path):
    earlier = Run.open(runs["weighted pair"])
    command = "train", earlier.graph.path, "-o", tmp_path, "--init-from", earlier.path, "--steps=4"
    cli(*command, "--checkpoint-every=2")
    for name in ("weights-00000000", "untrained", "ranker"):
        spoil(tmp_path / f"checkpoints/{name}.safetensors")
    assert "run the training command again" in refusal("evaluate", tmp_path)
    assert cli(*command).status == 0
    assert not biggae.evaluate(tmp_path)["baselines"].keys() & {"untrained", "carried"}
