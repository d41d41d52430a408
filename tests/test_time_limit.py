"""--time-limit, on a clock that only steps and rounds move, and what `train` says of its gains."""

from functools import partial

import pytest

import biggae
from biggae.config import TrainSettings
from biggae.errors import UserError
from biggae.runs.folder import Run
from biggae.training.deadline import Deadline
from biggae.training.smoothing import Smoother
from biggae.training.trainer import Trainer
from tests.helpers import cli


@pytest.fixture
def clock(monkeypatch):
    """A step takes a second, and a round of the start ten."""
    now = [0.0]

    def taking(seconds, work):
        def slow(*arguments):
            now[0] += seconds
            return work(*arguments)

        return slow

    class Time:
        monotonic = staticmethod(lambda: now[0])

    for module in ("deadline", "loop", "start", "stopping"):
        monkeypatch.setattr(f"biggae.training.{module}.time", Time)
    monkeypatch.setattr(Trainer, "step", taking(1, Trainer.step))
    monkeypatch.setattr(Smoother, "round", taking(10, Smoother.round))
    return now


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90m", 5400), ("1h30m", 5400), ("1.5 H", 5400), ("2min", 120), ("45", 45), (0.5, 0.5)],
)
def test_a_time_is_read(text, seconds):
    assert TrainSettings(time_limit=text).seconds == seconds


@pytest.mark.parametrize("text", ["", "0", "-5", "m", "1:30", "5 parsecs", "30m1h", "nan"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(UserError, match="such as 90m"):
        TrainSettings(time_limit=text)


def test_it_ends_in_time_with_a_judged_step_and_a_longer_limit_goes_on(graphs, tmp_path, clock):
    def train(limit):
        flags = {"dim": 8, "batch_size": 16, "patience": 1000, "time_limit": limit}
        return biggae.train(graphs["bare"].path, tmp_path, **flags)

    found = train(100)
    assert found["timed_out"] and 80 < clock[0] <= 100 and found["steps"] >= 40
    assert Run.open(tmp_path).metrics()[-1]["step"] == found["steps"]
    assert train(100)["steps"] == found["steps"]
    longer = train(found["settings"]["step_budget"] + 200)
    assert longer["steps"] > found["settings"]["step_budget"]
    assert clock[0] <= found["settings"]["step_budget"] + 200


def test_a_start_that_was_cut_short_is_made_again_alike(graphs, tmp_path, clock):
    command = "train", graphs["bare"].path, "-o", tmp_path, "--dim=8", "--time-limit=90"
    assert "propagated 3 times" in cli(*command).stderr
    before = Run.open(tmp_path).weights("0")["table"].clone()
    (tmp_path / "checkpoints/weights-00000000.safetensors").unlink()
    assert "step 0 again" in cli(*command).stderr
    assert Run.open(tmp_path).weights("0")["table"].equal(before)


def test_a_limit_that_is_spent_leaves_a_finished_run_alone(graphs, tmp_path, clock):
    train = partial(biggae.train, graphs["bare"].path, tmp_path, dim=8, patience=1000)
    assert train()["steps"] == train(time_limit=50)["steps"]


def test_what_follows_training_is_left_time_but_never_most_of_it(clock):
    assert Deadline(100, passes_after=3).left(pass_seconds=10) == 70
    assert Deadline(100, passes_after=30).left(pass_seconds=10) == 50


def test_train_forecasts_its_time_and_says_what_it_gained(graphs, tmp_path, clock):
    said = cli("train", graphs["bare"].path, "-o", tmp_path, "--dim=8", "--steps=32").stderr
    assert "about 27 s more, for 32 steps" in said
    progress = Run.open(tmp_path).progress
    for name, words in {"start": "the start", "paths": "counting paths"}.items():
        assert f"{progress.kept['ndcg'] / progress.controls[name] - 1:+.1%} against {words}" in said
    assert ("--decoder pair" in said) == (progress.kept["ndcg"] < progress.controls["paths"])
