"""`biggae.load`, `export`, callbacks and σ."""

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import biggae
from biggae.graph.ids import find_ids, find_sorted
from biggae.kernels.sparse import Csr
from biggae.models.dense import DenseReference
from biggae.runs import embedding
from biggae.runs.folder import Run
from biggae.scoring.dot import DotScorer
from examples.serve import server_for
from tests.helpers import cli, communities, files_in, finish, refusal, start

PAIRS = [(1, 2), (5, 9), (9, 5)]
FILTERED = {"history": [(999, 4), (5, 6)], "where": "label=3", "explain": True, "popularity": 0.5}


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("kind", ["weighted", "two-sided", "weighted pair"])
def test_it_answers_as_the_commands_do(runs, tmp_path, kind, exported):
    run = source = runs[kind]
    if exported:
        source = biggae.export(run, tmp_path / "model")["output"]
    model, out = biggae.load(source), tmp_path / "out.parquet"
    for found, command, flags in (
        (model.recommend([8, 5], top=3), biggae.recommend, {"ids": [8, 5], "top": 3}),
        (model.recommend(), biggae.recommend, {}),
        (model.recommend(overall=9), biggae.recommend, {"overall": 9}),
        (model.similar([8], top=3), biggae.similar, {"id": [8], "top": 3}),
        (model.recommend(**FILTERED), biggae.recommend, FILTERED),
        (model.score(PAIRS), biggae.score, {"pairs": PAIRS}),
        (model.match(), biggae.match, {}),
        (model.embeddings(), biggae.embed, {}),
    ):
        for folder in {run, source}:
            command(folder, output=out, overwrite=True, **flags)
            assert found.to_pylist() == pq.read_table(out).to_pylist()
    assert model.embeddings(["7", 2]).equals(model.embeddings().take([7, 2]))


@pytest.mark.parametrize("kind", ["dense", "two-sided"])
@pytest.mark.parametrize("top", [4, 500])
def test_one_node_gets_what_it_gets_among_all(runs, kind, top):
    model = biggae.load(runs[kind])
    everyone = model.recommend(top=top).to_pandas()
    with ThreadPoolExecutor(4) as threads:
        for node, alone in enumerate(threads.map(lambda n: model.recommend(n, top=top), range(30))):
            expected = everyone[everyone.src == node]
            assert alone["score"].to_pylist() == approx(expected.score.tolist(), abs=1e-5)
            assert set(alone["dst"].to_pylist()) == set(expected.dst)


@given(
    st.sets(st.integers(-9, 30), min_size=1),
    st.lists(st.sampled_from(["7", "07", "-1", "é", "12"])),
    st.booleans(),
)
def test_the_search_for_a_few_ids_equals_the_join(known, wanted, as_text):
    known = pa.array(sorted(map(str, known)) if as_text else sorted(known))
    wanted = pa.array(wanted, pa.string())
    assert find_sorted(wanted, known).tolist() == find_ids(wanted, known).tolist()


def test_a_model_needs_no_graph_no_run_and_no_dgl(tmp_path):
    biggae.fit(communities()[0], tmp_path / "z", dim=8, steps=2)
    model = biggae.load(tmp_path / "z.run")
    biggae.export(tmp_path / "z.run", tmp_path / "model")
    shutil.rmtree(tmp_path / "z.run")
    before = files_in(tmp_path)
    script = (
        "import sys, json, biggae; sys.modules['dgl'] = None; model = biggae.load(sys.argv[1])\n"
        "print(json.dumps([model.recommend([5]).to_pylist(), model.score([(1, 2)]).to_pylist()]))\n"
        "import biggae.cli, biggae.serving.answers; print(*sys.modules)"
    )
    answers, modules = finish(start("-c", script, tmp_path / "model")).stdout.splitlines()
    found, of_training = json.loads(answers), "softmax|first_layer|updates|relaxation|draws|walks"
    assert not re.findall(rf"biggae\.(?:models|sampling|runs|kernels\.(?:{of_training}))", modules)
    assert found == [model.recommend([5]).to_pylist(), model.score([(1, 2)]).to_pylist()]
    assert files_in(tmp_path) == before


def test_mistakes_with_a_model_folder(runs, tmp_path):
    folder, out = tmp_path / "model", tmp_path / "out"
    biggae.export(runs["bare"], folder)
    assert "--overwrite" in refusal("export", runs["bare"], "-o", folder)
    assert cli("export", runs["dense"], "-o", folder, "--overwrite").status == 0
    assert "no part of a MODEL" in refusal(
        "export", runs["bare"], "-o", runs["bare"], "--overwrite"
    )
    assert "need the RUN" in refusal("recommend", folder, "-o", out, "--edges=train")
    assert "is a MODEL" in refusal("evaluate", folder)
    with (folder / "embeddings.npy").open("r+b") as file:
        file.seek(500)
        file.write(bytes(8))
    assert "is damaged" in refusal("recommend", folder, "-o", out)


def test_the_example_serves_it_on_loopback(runs):
    model, browser = biggae.load(runs["bare"]), build_opener(ProxyHandler({}))
    with server_for(model, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/?top=3&id="
        assert (
            json.load(browser.open(url + "5"))
            == model.recommend([5], top=3, explain=True).to_pylist()
        )
        visitor = json.load(browser.open(url + "&seen=8&seen=16&where=id=7"))
        assert [(row["src"], row["dst"]) for row in visitor] == [("visitor", 7)]
        with pytest.raises(HTTPError) as refused:
            browser.open(url + "ghost")
        assert refused.value.code == 400 and "'ghost'" in json.load(refused.value)["error"]
        server.shutdown()


def test_no_command_computes_the_same_embeddings_twice(tmp_path, monkeypatch):
    computed, inner = [], embedding.Layerwise.__init__

    def counting(self, model, graph, x, table):
        first = table(Csr.selecting(torch.arange(9)))
        computed.append((len(graph.a_hat.indices), first.numpy().tobytes()))
        inner(self, model, graph, x, table)

    monkeypatch.setattr(embedding.Layerwise, "__init__", counting)
    for command in (
        lambda: biggae.fit(communities()[0], tmp_path / "z", dim=8, steps=4),
        lambda: biggae.report(tmp_path / "z.run", tmp_path / "report.html"),
        lambda: biggae.score(tmp_path / "z.run", PAIRS, tmp_path / "scores", edges="train"),
    ):
        computed.clear()
        command()
        assert len(set(computed)) == len(computed) > 0


def test_a_callback_sees_each_validation_and_may_stop_training(graphs, tmp_path):
    rows, flags = [], {"preset": "paper", "steps": 100}

    def watch(row):
        rows.append(row)
        return row["step"] >= 20

    assert biggae.train(graphs["bare"].path, tmp_path, callback=watch, **flags)["steps"] == 20
    assert rows == Run.open(tmp_path).metrics() and {"loss", "val_auc"} <= rows[-1].keys()
    assert biggae.train(graphs["bare"].path, tmp_path, **flags)["steps"] == 20
    assert biggae.train(graphs["bare"].path, tmp_path, preset="paper", steps=30)["steps"] == 30


def test_sigma_is_the_dense_references(graphs, runs, tmp_path):
    run, out = tmp_path / "run", tmp_path / "z.parquet"
    biggae.train(graphs["dense"].path, run, preset="paper", model="vgae", steps=9)
    biggae.embed(run, out, sigma=True, edges="train")
    reference, weights = DenseReference(graphs["dense"], variational=True), Run.open(run).weights()
    reference.load_state_dict(weights, strict=False)
    expected = reference.encode()[1].exp().detach().numpy()
    assert np.array(pq.read_table(out)["sigma"].to_pylist()) == approx(expected, rel=1e-4)
    assert "--model vgae" in refusal("embed", runs["dense"], "-o", out, "--sigma")


def test_the_defaults_sigma_is_in_the_embeddings_units(graphs, tmp_path):
    run, out = tmp_path / "run", tmp_path / "z.csv"
    biggae.train(graphs["bare"].path, run, model="vgae", dim=5, steps=0)
    biggae.embed(run, out, sigma=True, edges="train")
    table = pa.csv.read_csv(out).to_pandas()
    mu, sigma = (table.filter(like=name).to_numpy() for name in ("embedding_", "sigma_"))
    # Untrained, σ is e⁻² where μ has a length of √4. The degree's coordinate is certain.
    assert (
        approx(np.tile(np.linalg.norm(mu[:, :4], axis=1) / 2 / np.e**2, (4, 1)), rel=1e-4)
        == sigma[:, :4].T
    )
    assert not sigma[:, 4].any()
    assert biggae.evaluate(run, embeddings=out)["test"]["auc"] == approx(
        biggae.evaluate(run)["test"]["auc"]
    )


@given(st.integers(0, 1000), st.sampled_from([1, 7, 400]), st.sampled_from([1, 3]))
def test_the_8_bit_first_pass_misses_nothing(seed, k, stride):
    rng = np.random.default_rng(seed)
    z = rng.standard_normal((300, 6)) ** 3 * rng.choice([0, 1e-3, 1, 1e3], 6) + rng.choice(
        [0, 50], 6
    )
    plain, served = (DotScorer(torch.tensor(z, dtype=torch.float32)) for _ in range(2))
    served.serve()
    barred = rng.integers(300, size=20)
    asked = np.array([seed % 300]), np.arange(10, 300, stride), lambda *_: (0 * barred, barred), k
    assert served.top(*asked).scores == approx(
        plain.top(*asked).scores, rel=1e-5, abs=1e-6 * (z**2).max()
    )
