"""Settings reach the model, and the functions show them as keywords."""

import inspect

import pytest

import biggae
from biggae import config, keywords
from biggae.runs.folder import Run
from tests.helpers import cli, needs_dgl, refusal, trainer_for


@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (biggae.prepare, config.PrepareSettings.declared()),
        (biggae.train, config.TrainSettings.declared()),
        (biggae.fit, set(config.fit_fields())),
        (biggae.embed, config.EmbedSettings.declared()),
        (biggae.evaluate, config.EvaluateSettings.declared()),
        (biggae.score, config.ScoreSettings.declared()),
        (biggae.recommend, config.RecommendSettings.declared()),
        (biggae.similar, config.SearchSettings.declared()),
        (biggae.load, config.ModelSettings.declared()),
        (biggae.dataset, config.SyntheticSettings.declared()),
    ],
)
def test_a_function_shows_every_flag_and_no_other(function, settings):
    (typed,) = function.__annotations__["settings"].__args__
    assert set(typed.__annotations__) == settings <= set(inspect.signature(function).parameters)


@pytest.mark.parametrize(
    ("typed", "settings"),
    [
        (keywords.Pair, config.PairSettings),
        (keywords.Search, config.SearchSettings),
        (keywords.Request, config.RecommendSettings),
    ],
)
def test_a_loaded_model_shows_those_that_loading_has_not_settled(typed, settings):
    assert set(typed.__annotations__) == settings.declared() - config.ModelSettings.declared() - {
        "ids"
    }


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_negatives_set_the_size_of_the_pools(graphs, preset):
    batch = trainer_for(graphs["bare"], preset=preset, negatives=7).sampler.batch(0)
    assert {len(pool) for pool in batch.negatives} == {7}


@pytest.mark.parametrize("typed", [False, True])
def test_a_high_temperature_flattens_the_softmax(graphs, typed_graphs, typed):
    def steepness(temperature):
        graph = typed_graphs["symmetric"] if typed else graphs["dense"]
        trainer = trainer_for(graph, temperature=temperature, dim=16)
        return trainer.gradients(*next(trainer.batches(0)))[1]().dense.norm()

    assert steepness(0.1) > 30 * steepness(10)


def test_an_update_keeps_the_temperature(graphs, tmp_path):
    biggae.train(graphs["bare"].path, tmp_path / "a", temperature=0.5, dim=4, steps=0)
    found = biggae.train(graphs["bare"].path, tmp_path / "b", init_from=tmp_path / "a", steps=0)
    assert found["settings"]["temperature"] == found["settings"]["table_temperature"] == 0.5


def test_the_papers_loss_has_no_temperature(graphs, tmp_path):
    command = "train", graphs["bare"].path, "-o", tmp_path / "run", "--preset=paper"
    assert "drop --temperature" in refusal(*command, "--temperature=1")


def test_patience_counts_validations_without_a_gain(graphs, tmp_path):
    def stopped_at(patience):
        flags = {"patience": patience, "lr": 0, "dim": 4}
        found = biggae.train(graphs["bare"].path, tmp_path / str(patience), **flags)
        return found["steps"], found["kept_step"], found["settings"]

    (short, kept, settings), longer, never = map(stopped_at, (3, 5, 0))
    assert kept == 0 and longer[0] - short == 2 * settings["validate_every"]
    assert never[0] == never[1] == settings["step_budget"] > longer[0]


@needs_dgl
def test_an_encoder_takes_arguments_which_its_run_keeps(graphs, tmp_path):
    from tests.encoders import Convolution

    run, named = tmp_path / "run", "--encoder=tests.encoders:Convolution"
    command = "train", graphs["dense"].path, "-o", run, named, "--steps=2"
    assert "unexpected keyword argument 'wide'" in refusal(*command, "--encoder-args=wide=1")
    assert "one to a flag" in refusal(*command, "--encoder-args=width=8,norm=right")
    assert "KEY=VALUE" in refusal(*command, "--encoder-args=width")
    assert cli(*command, "--encoder-args=width=11", "--encoder-args=norm=right").status == 0
    opened = Run.open(run, Convolution)
    first = opened.model(opened.graph, opened.weights()).encoder.module.layers[0]
    assert (first._out_feats, first._norm) == (11, "right")
    assert len(biggae.load(run, encoder=Convolution).recommend([3])) == 10
    assert "--encoder-args was" in refusal(*command, "--encoder-args=width=12")
