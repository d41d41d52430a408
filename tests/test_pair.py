"""`--decoder pair`, and the paths that it sees."""

import json
import shutil
from itertools import combinations

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize

import biggae
from biggae.graph.adjacency import Adjacency
from biggae.graph.folder import Graph
from biggae.rerank import folds, paths, profiles, words
from biggae.rerank.walks import END
from biggae.runs.embedding import EmbeddingCache
from biggae.runs.folder import Run
from biggae.training import second_stage
from tests.helpers import cli, communities, finish, id_pairs, prepared, refusal, torchrun

FLAGS = {"decoder": "pair", "dim": 8, "steps": 4}


@pytest.fixture(autouse=True)
def few_folds(monkeypatch):
    monkeypatch.setattr(folds, "WANTED_EDGES", 200)


def matrix_of(adjacency):
    rows, eids = adjacency.eids(np.arange(adjacency.num_nodes))
    a = np.zeros((adjacency.num_nodes,) * 2)
    a[rows, adjacency.indices[eids]] = 1 if adjacency.weights is None else adjacency.weights[eids]
    return a


def as_matrix(nodes, values):
    matrix = np.zeros((len(nodes), len(nodes) + 1))
    np.put_along_axis(matrix, nodes.clip(max=len(nodes)), values, 1)
    return matrix[:, :-1]


@pytest.mark.parametrize("kind", ["bare", "weighted", "two-sided"])
def test_profiles_and_features_equal_dense_maths(graphs, kind):
    found = paths.Paths.of(graphs[kind], "train")
    own, a = found.nodes.profiles, matrix_of(found.graph)
    linked, strength, count = (a > 0) * 1.0, a.sum(axis=1).clip(min=0.01), len(a)
    products = a / strength**0.5 @ a.T
    lengths = products.diagonal().clip(min=1e-18) ** 0.5
    cosines = products / np.outer(lengths, lengths) * (1 - np.eye(count))
    assert np.sort(own.cosines) == approx(np.sort(cosines)[:, -profiles.LENGTH :], abs=1e-5)

    for node in range(0, count, 23):
        x = linked[own.similar[node][own.similar[node] != END]]
        ridge = profiles.RIDGE + profiles.RIDGE_PER_NEIGHBOUR * linked[node].sum()
        expected = np.linalg.solve(x @ x.T + ridge * np.eye(len(x)), x @ linked[node])
        assert own.coefficients[node, : len(x)] == approx(expected, abs=1e-5)

    walks = np.linalg.inv(np.eye(count) - (1 - profiles.RESTART) * a / strength[:, None])
    exact, near = walks / strength**0.5, as_matrix(own.near, own.visits)
    assert (near <= exact + 1e-5).all() and near.sum() > 0.6 * exact[near > 0].sum()

    u, v = np.random.default_rng(0).integers(count, size=(2, 500))
    features = np.zeros((500, paths.WIDTH), np.float32)
    found.describe(found.nodes, u, v, features)
    votes, shared = features[:, profiles.FACTS :], features[:, 2 * paths.PER_END :]
    similar = as_matrix(own.similar, own.cosines)
    assert votes[:, 5] == approx((similar**2 @ linked)[u, v], abs=1e-5)
    assert votes[:, 7] == approx(
        (as_matrix(own.similar, own.coefficients) @ linked)[u, v], abs=1e-5
    )
    assert shared[:, 0] == approx((similar @ similar.T)[u, v], abs=1e-5)
    assert shared[:, 1] == approx((near @ near.T)[u, v], abs=1e-5)
    assert shared[:, 4] == approx((linked @ linked)[u, v])
    assert shared[:, 6] == approx((a / strength @ a)[u, v], rel=1e-4)


def test_words_give_scikit_learns_tf_idf_cosines(graphs, tmp_path, monkeypatch):
    monkeypatch.setattr(words, "LENGTH", 150)
    graph = Graph.open(shutil.copytree(graphs["sparse"].path, tmp_path / "g"))
    own = TfidfTransformer().fit_transform(graph.features(graph.transform).copy()).toarray()
    around = normalize((matrix_of(graph.adjacency("train")) + np.eye(200)) @ own)
    u, v = np.random.default_rng(0).integers(200, size=(2, 500))
    found, cosines = words.Words.of(graph, graph.transform, "train"), np.zeros((500, 3), "f4")
    found.compare(found, u, v, cosines)
    expected = own @ own.T, own @ around.T + around @ own.T, around @ around.T
    assert approx(np.stack(expected)[:, u, v], abs=1e-5) == cosines.T


def test_words_serve_an_exported_model_and_its_histories(graphs, tmp_path):
    biggae.train(graphs["sparse"].path, tmp_path / "run", **FLAGS)
    model = biggae.load(biggae.export(tmp_path / "run", tmp_path / "model")["output"])
    usual = model.recommend([5], explain=True)
    assert usual.equals(biggae.load(tmp_path / "run").recommend([5], explain=True))
    history = [(5, usual["because"][0][0].as_py()), (-3, 9)]
    visiting = model.recommend(history=history, popularity=1)
    assert visiting["score"].to_numpy()[:10] == approx(usual["score"].to_numpy(), abs=1e-4)


def test_two_hubs_are_compared_on_a_sample_of_their_neighbours():
    leaves = np.arange(2, 50_002)
    src, dst = np.hstack([[0 * leaves, leaves], [1 + 0 * leaves[::2], leaves[::2]]])
    graph = Adjacency.of(50_002, np.append(src, dst), np.append(dst, src))
    own, features = paths.SomePaths(graph, 2), np.zeros((1, paths.WIDTH), "f4")
    own.describe(own.nodes, np.array([0]), np.array([1]), features)
    assert features[0, 2 * paths.PER_END + 4] == approx(25_000, rel=0.01)


def test_folds_set_aside_distinct_training_edges_and_see_none_of_them(graphs, tmp_path):
    graph, seen = graphs["weighted"], set()
    training = set(map(tuple, graph.pairs("train").T.tolist()))
    for number in range(10):
        (tmp_path / str(number)).mkdir()
        fold = folds.Fold(graph, number, 0, tmp_path / str(number))
        aside = set(map(tuple, fold.set_aside[:2].T.tolist()))
        visible = np.argwhere(np.triu(matrix_of(fold.adjacency("train")))).tolist()
        assert set(map(tuple, visible)) == training - aside and not aside & seen
        seen |= aside
    assert seen == training


def test_the_test_edges_have_no_say_in_the_ranker(graphs, tmp_path):
    split, rankers = graphs["bare"], []
    given = {"nodes": {"id": np.arange(200)}, "val": 0}
    for name, test in {"a": split.pairs("test"), "b": split.pairs("val")}.items():
        graph = prepared(tmp_path / name, split.pairs("train"), test_edges=test, **given)
        biggae.train(graph.path, tmp_path / f"{name}.run", **FLAGS)
        rankers.append(Run.open(tmp_path / f"{name}.run").ranker())
    torch.testing.assert_close(*rankers, rtol=0, atol=0)


def test_profiles_made_when_needed_describe_pairs_as_the_stored_ones_do(graphs):
    graph, rng = graphs["weighted"], np.random.default_rng(0)
    stored, lazy = paths.Paths.of(graph, "train"), paths.SomePaths(graph.adjacency("train"), 150)
    for src, dst in rng.integers(200, size=(3, 2, 25)):
        expected, found = np.zeros((2, len(src), paths.WIDTH), np.float32)
        stored.describe(stored.nodes, src, dst, expected)
        lazy.describe(lazy.nodes, src, dst, found)
        assert expected.any() and (found == expected).all()


@pytest.mark.parametrize("kind", ["one_side", "bipartite", "directed", "no_folds"])
def test_a_random_graph_scores_a_half(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("biggae.metrics.protocols.COSTLY_RANKED_SCORES", 0)  # the MRR is not read
    edges = np.random.default_rng(0).integers(3000, size=(2, 10_000))
    flags = {"val": 0.1} if kind == "no_folds" else {kind: True}
    found = biggae.fit(edges, tmp_path / "z", test=0.3, **FLAGS, **flags)["test"]
    assert found.get("auc_direction", 0.5) == approx(0.5, abs=0.03)
    assert found["auc"] == approx(0.5, abs=0.03) and found["recall@10_all"] < 0.01


@pytest.mark.parametrize(("directed", "least"), [(False, 0.8), (True, 0.7)])
def test_it_finds_what_an_inner_product_misses(tmp_path, directed, least):
    """Overlapping cliques do not fit into three dimensions, and common neighbours reveal them."""
    groups = np.random.default_rng(0).permutation(1800).reshape(-1, 6) % 600
    cliques = [pair for group in groups.tolist() for pair in combinations(group, 2)]
    flags = {"dim": 4, "steps": 20, "directed": directed}
    dot = biggae.fit(cliques, tmp_path / "z", **flags)
    assert directed or "--decoder pair" in cli("evaluate", tmp_path / "z.run").stdout
    pair = biggae.fit(cliques, tmp_path / "z", decoder="pair", **flags)
    assert pair["baselines"]["inner_product"]["auc"] == dot["test"]["auc"]
    assert pair["test"]["mrr"] > least > dot["test"]["mrr"] + 0.4
    assert "--decoder was pair" in refusal(
        "train", tmp_path / "z.run/graph", "-o", tmp_path / "z.run", "--dim=4"
    )


def test_with_enough_validation_edges_the_encoder_is_trained_once(tmp_path, monkeypatch):
    monkeypatch.delattr(second_stage, "Fold")
    groups = np.random.default_rng(0).permutation(3600).reshape(-1, 6) % 1200
    cliques = [pair for group in groups.tolist() for pair in combinations(group, 2)]
    found = biggae.fit(cliques, tmp_path / "z", val=0.1, dim=4, steps=20, decoder="pair")
    assert found["test"]["mrr"] > 0.8 > found["baselines"]["inner_product"]["mrr"] + 0.4


def test_every_command_gives_the_same_symmetric_scores(runs, tmp_path):
    model = biggae.load(runs["weighted pair"])
    dot = model.scorer.first_stage
    for table in (model.recommend(top=3), model.recommend(overall=20), model.match()):
        src, dst = (table[end].to_numpy() for end in ("src", "dst"))
        for pairs in ([src, dst], [dst, src]):
            assert model.score(np.stack(pairs))["score"].to_numpy() == approx(
                table["score"].to_numpy(), abs=1e-4
            )
        assert dot.pairs(src, dst) != approx(table["score"].to_numpy(), abs=0.1)
    assert biggae.report(runs["two-sided pair"], tmp_path / "report.html")["top_predictions"]


def test_the_shortlist_holds_nearly_all_of_the_best(runs, monkeypatch):
    monkeypatch.setattr("biggae.rerank.scorer.ALL_RANKED_TO", 0)
    monkeypatch.setattr("biggae.rerank.scorer.BY_EMBEDDING", 10)
    model = biggae.load(runs["weighted pair"])
    best, found = (model.recommend(top=5, exact=e).select(["src", "dst"]) for e in (True, False))
    assert not best.equals(found)
    assert len(found.join(best, ["src", "dst"], join_type="inner")) > 0.9 * len(best)
    pairs = set(map(frozenset, zip(*found.to_pydict().values(), strict=True)))
    assert set(map(len, pairs)) == {2} and not pairs & id_pairs(Run.open(runs["weighted"]).graph)


def test_it_resumes_to_the_same_bytes(graphs, tmp_path, monkeypatch):
    graph, whole, parts = graphs["bare"].path, tmp_path / "whole", tmp_path / "parts"
    biggae.train(graph, whole, **FLAGS)
    with monkeypatch.context() as patched:
        patched.setattr(second_stage, "fit", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            biggae.train(graph, parts, **FLAGS)
    assert "unfinished" in refusal("recommend", parts, "-o", tmp_path / "links")
    biggae.train(graph, parts, **FLAGS | {"decoder": "dot"})
    assert biggae.recommend(parts, tmp_path / "links")["exact"]
    monkeypatch.setattr("biggae.training.trainer.Trainer.step", None)  # no fold is trained again
    biggae.train(graph, parts, **FLAGS)
    stored = [(run / "checkpoints/ranker.safetensors") for run in (whole, parts)]
    torch.testing.assert_close(*(Run.open(run).ranker() for run in (whole, parts)), rtol=0, atol=0)
    assert not (parts / "checkpoints/folds").exists()
    stored[1].write_bytes(stored[1].read_bytes()[:-9])
    assert "damaged" in refusal("recommend", parts, "-o", tmp_path / "links")


def test_nodes_that_arrive_later_are_ranked(runs, tmp_path):
    edges, nodes = communities(nodes=240)
    later = prepared(tmp_path / "later", edges, nodes=nodes, weight="strength")
    biggae.recommend(runs["weighted pair"], tmp_path / "links", graph=later.path, id=[230])
    links = pq.read_table(tmp_path / "links")
    biggae.train(later.path, tmp_path / "next", init_from=runs["weighted pair"], steps=0)
    assert EmbeddingCache(Run.open(tmp_path / "next")).scorer("all").ranker
    assert len(links) == 10 == len(biggae.load(tmp_path / "next").recommend([230]))


def test_two_ranks_train_it(tmp_path):
    graph = prepared(tmp_path / "g", communities(4000, 200_000, 40)[0])  # large enough for one fold
    flags = "--decoder=pair", "--dim=8", "--steps=8", "--device=cpu", "--json"
    found = finish(torchrun(2, "jobs/train_ddp.py", graph.path, "-o", tmp_path / "run", *flags))
    assert json.loads(found.stdout)["settings"]["decoder"] == "pair"
    assert Run.open(tmp_path / "run").ranker()


def test_too_few_edges_are_refused_before_any_work(tmp_path):
    with pytest.raises(biggae.UserError, match="needs 100 training edges"):
        biggae.fit([(1, 2), (2, 3)], tmp_path / "z", decoder="pair")
    assert not list(tmp_path.iterdir())


def test_a_run_taken_further_never_answers_with_its_old_ranker(learnable, tmp_path, monkeypatch):
    monkeypatch.setattr(folds, "WANTED_EDGES", 200)
    run, command = tmp_path / "run", ("train", learnable["bare"].path, "--dim=8", "--decoder=pair")
    cli(*command, "-o", run, "--steps=0")
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(second_stage, "fit", lambda *_: 1 / 0)
        cli(*command, "-o", run, "--steps=16")
    assert Run.open(run).progress.kept_step > 0
    for asking in ("export", "recommend", "report"):
        assert "is unfinished" in refusal(asking, run, "-o", tmp_path / "out")
    assert "is unfinished" in refusal(*command, "-o", tmp_path / "next", "--init-from", run)
    said = cli(*command, "-o", run, "--steps=16").stderr
    assert "going on with the pair decoder" in said and "already finished" not in said
    assert "already finished" in cli(*command, "-o", run, "--steps=16").stderr
    assert cli("export", run, "-o", tmp_path / "out").status == 0


@pytest.mark.parametrize("kind", ["directed", "triples", "symmetric", "two-sided"])
def test_it_serves_direction_and_relations(typed_graphs, tmp_path, kind):
    run, graph = tmp_path / "run", typed_graphs[kind]
    ask = {"relation": "treats"} if graph.relations else {}
    biggae.train(graph.path, run, **FLAGS | {"steps": 20})  # so that some scores are positive
    biggae.export(run, tmp_path / "model")
    model, exported = biggae.load(run), biggae.load(tmp_path / "model")
    for end, side in enumerate([None] if kind == "symmetric" else ["src", "dst"]):
        links = model.recommend([2, 12], side=side, **ask)
        assert links.equals(exported.recommend([2, 12], side=side, **ask))
        pairs = np.array([links["src"], links["dst"]])[:: 1 - 2 * end]
        scores = model.score(pairs, **ask)["score"].to_numpy()
        assert scores == approx(links["score"].to_numpy(), abs=1e-3)
    if kind != "two-sided":
        there, back = model.score([(2, 4), (4, 2)], **ask)["score"].to_pylist()
        assert (there == approx(back, abs=1e-4)) == (kind == "symmetric")
    assert len(model.recommend(history=[(-1, 4), (-1, 12)], **ask)) == 10
    assert len(model.match(**ask)) > 10
