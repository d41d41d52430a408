"""What a model of a graph with node types answers, against its own vectors and brute force."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from pytest import approx

import biggae
from biggae import GraphAutoEncoder, UserError
from tests.helpers import BUYS, HAS, ROOT, cli, prepared, real, refusal, shop

AROUND_ASTHMA = [32587, 60892, 9667]


@pytest.fixture(scope="module")
def runs(shop_run, tmp_path_factory):
    """`every` has three targets, and so operators for the directed one."""
    folder = tmp_path_factory.mktemp("answers")
    graph = prepared(folder / "g", shop(), directed=True, names="name")
    biggae.train(graph.path, folder / "every", steps=20, dim=12, patience=0)
    biggae.export(shop_run, folder / "exported")
    return {"run": shop_run, "exported": folder / "exported", "every": folder / "every"}


@pytest.fixture(scope="module", params=["run", "exported", "every"])
def model(request, runs):
    return biggae.load(runs[request.param])


def vectors(model, ntype, **ask):
    table = model.embeddings(type=ntype, **ask).to_pandas()
    assert set(table["type"]) == {ntype}
    return pd.DataFrame(np.stack(table["embedding"]), table["id"])


@pytest.mark.parametrize("key", [BUYS, HAS])
@pytest.mark.parametrize("end", [0, 1])
def test_lists_are_the_best_inner_products_of_the_right_type(model, key, end):
    own, other = key[::2][:: 1 - 2 * end]
    scores = vectors(model, own, relation=key[1]) @ vectors(model, other, relation=key[1]).T
    for query, known in shop()[key].to_numpy()[:, :: 1 - 2 * end]:
        scores.loc[query, known] = -np.inf
    found = model.recommend(top=3, relation=key[1], type=own).to_pandas()
    assert set(zip(found["src_type"], found["dst_type"], strict=True)) == {(own, other)}
    assert found["score"].to_numpy() == approx(-np.sort(-scores)[:, :3].ravel(), abs=1e-3)
    rows = scores.stack().loc[list(zip(found["src"], found["dst"], strict=True))]
    assert found["score"].to_numpy() == approx(rows.to_numpy(), abs=1e-3)


@pytest.mark.parametrize("relation", ["buys", "knows", "has"])
def test_an_answers_rows_can_be_scored_as_they_are(model, relation):
    ways = [{}] + [{"side": "dst"}] * (relation != "knows" or model.schema.directed)
    for way in ways:
        found = model.recommend([3, 4], top=2, relation=relation, **way)
        for columns in (found.column_names, [c for c in found.column_names if "type" not in c]):
            again = model.score(found.select(columns))
            assert again["score"].to_numpy() == approx(found["score"].to_numpy(), abs=1e-3)
            assert again.select(["src", "dst"]).equals(found.select(["src", "dst"]))


def test_with_one_target_the_embeddings_need_no_relation(runs, tmp_path):
    model = biggae.load(runs["run"])
    score = model.score([(3, 5)])["score"][0].as_py()
    assert vectors(model, "user").loc[3] @ vectors(model, "item").loc[5] == approx(score, abs=1e-4)
    biggae.embed(runs["run"], tmp_path / "z.parquet")
    written = pq.read_table(tmp_path / "z.parquet").to_pandas()
    assert written["type"].value_counts().to_dict() == {"user": 200, "item": 150, "tag": 30}
    biggae.embed(runs["run"], tmp_path / "z.npy", type="item")
    assert np.load(tmp_path / "z.npy") == approx(vectors(model, "item").to_numpy(), abs=1e-5)


def test_a_name_tells_its_side_and_a_mistyped_one_gets_the_nearest(model):
    found = model.recommend("thing 17", relation="buys").to_pandas()
    assert (set(found["src"]), set(found["dst_type"]), set(found["side"])) == (
        {17},
        {"user"},
        {"dst"},
    )
    with pytest.raises(UserError, match="the nearest are 'thing 117'"):
        model.recommend("Thnig 117", relation="buys")


def test_an_id_of_several_types_needs_its_type(runs, tmp_path):
    asking = "similar", runs["run"], "--id=3", "-o", tmp_path / "s.csv"
    assert "give --type" in refusal(*asking)
    assert "choose from 'item'" in refusal(*asking, "--type=items")
    assert cli(*asking, "--type=tag").status == 0
    assert set(pd.read_csv(tmp_path / "s.csv")["dst_type"]) == {"tag"}


def test_filters_apply_to_the_candidates_type(model):
    items, ask = shop()["item"], {"relation": "buys", "top": 150}
    every = model.recommend([3], **ask)["dst"].to_pylist()
    north = set(items["id"][items["region"] == "north"]) - {every[0]}
    found = model.recommend([3], where="region=north", exclude=[(3, every[0])], **ask)
    assert found["dst"].to_pylist() == [item for item in every if item in north]


def test_a_new_user_with_a_known_ones_history_gets_a_like_list(runs):
    model, buys = biggae.load(runs["run"]), shop()[BUYS]
    history = buys[buys["src"] < 20].assign(src=buys["src"] + 1000)
    new, known = (
        model.recommend(history=history).to_pandas(),
        model.recommend(range(20)).to_pandas(),
    )
    assert set(new["dst_type"]) == {"item"} and not len(new.merge(history))
    assert len(new.assign(src=new["src"] - 1000).merge(known, on=["src", "dst"])) > 0.5 * len(new)


def test_a_history_may_hold_other_edge_types(runs):
    history = pd.DataFrame({"src": 1000, "dst": [3, 3], "relation": ["knows", "buys"]})
    found = biggae.load(runs["run"]).recommend(history=history[:1], top=150, explain=True)
    assert len(found) == 150 and found["path_relations"][0].as_py()[0] == "knows"
    assert len(biggae.load(runs["run"]).recommend(history=history, top=150)) == 149


def test_the_figures_and_the_report_go_by_edge_type(runs, tmp_path):
    found = biggae.evaluate(runs["every"])
    assert [row["relation"] for row in found["test"]["by_relation"]] == ["buys", "has", "knows"]
    biggae.report(runs["every"], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(f"{row['mrr']:.3f}" in page for row in found["test"]["by_relation"])


def test_the_estimator_takes_tables_by_type():
    fitted = GraphAutoEncoder(dim=8, steps=2).fit(shop(), target="buys")
    z = fitted.transform()
    assert z[(fitted.types_ == "tag") & (fitted.ids_ == 3)] == approx(
        fitted.vectors([3], type="tag")
    )


def test_the_guides_commands_run(tmp_path, monkeypatch, capsys):
    """On a part of its graph."""
    for file in real("hne-pubmed").glob("*_*.parquet"):
        table = pd.read_parquet(file)
        ids = table.filter(["src", "dst", "id"])
        kept = ((ids < 4000) | ids.isin(AROUND_ASTHMA)).all(axis=1)
        table[kept | (table.index == 0) & ("src" in ids)].to_parquet(
            tmp_path / file.name, index=False
        )
    monkeypatch.chdir(tmp_path)
    guide = (ROOT / "docs/types-guide.md").read_text()
    for language, block in re.findall(r"```(\w+)\n(.*?)```", guide, re.S):
        if language == "toml":
            Path("graph.toml").write_text(block)
        if language == "python":
            exec(block, {})
        for line in block.splitlines() if language == "sh" else []:
            found = cli(*shlex.split(line)[1:], *["--steps=2", "--dim=16"] * (" fit " in line))
            assert found.status == 0, found.stderr
    assert set(pd.read_csv("asthma.csv")["dst_type"]) == {"chemical"}
    assert capsys.readouterr().out.count("asthma") == 3
