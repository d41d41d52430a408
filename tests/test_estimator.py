import pickle
import shutil
from importlib.metadata import requires

import joblib
import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

import biggae
from biggae import GraphAutoEncoder
from tests.helpers import all_ids, communities, needs_dgl, prepared

EDGES, NODES = communities(40, 300, 4)
SRC, DST = (EDGES[end].to_numpy().copy() for end in ("src", "dst"))
QUICK = {"dim": 8, "steps": 3}


def as_dgl():
    import dgl

    return dgl.graph((SRC, DST))


@pytest.mark.parametrize(
    "make",
    [
        lambda: pd.DataFrame({"Source": SRC, "Target": DST}, index=SRC),
        lambda: pl.from_arrow(EDGES),
        lambda: sparse.coo_array((np.ones(len(SRC)), (SRC, DST))).tocsr(),
        lambda: nx.Graph(list(zip(SRC.tolist(), DST.tolist(), strict=True))),
        lambda: torch.tensor(np.stack([SRC, DST])),
        lambda: np.c_[SRC, DST],
        pytest.param(as_dgl, marks=needs_dgl),
    ],
)
def test_every_kind_of_object_gives_the_same_graph(tmp_path, make):
    assert prepared(tmp_path / "a", make()).hash == prepared(tmp_path / "b", EDGES).hash


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical])
def test_text_columns_of_polars(tmp_path, kind):
    frame = pl.DataFrame({"src": ["a", "b"], "dst": ["b", "07"]}).cast(kind)
    assert all_ids(prepared(tmp_path / "g", frame)) == ["07", "a", "b"]


def test_networkx_keeps_weights_and_lone_nodes(tmp_path):
    network = nx.Graph([("a", "b", {"weight": 2}), ("b", "c", {"weight": 0.5})])
    network.add_node("alone")
    graph = prepared(tmp_path / "g", network, weight="weight")
    assert all_ids(graph) == ["a", "alone", "b", "c"]
    assert graph.table("train")["weight"].to_pylist() == [2, 0.5]


def test_it_gives_what_the_commands_give(tmp_path):
    pq.write_table(EDGES, tmp_path / "edges.parquet")
    model = GraphAutoEncoder(**QUICK)
    z = model.fit_transform(tmp_path / "edges.parquet", nodes=NODES)
    biggae.fit(EDGES, tmp_path / "z.parquet", nodes=NODES, **QUICK)
    written = pq.read_table(tmp_path / "z.parquet")
    assert model.ids_.tolist() == written["id"].to_pylist()
    assert z.tolist() == written["embedding"].to_pylist()
    assert (model.vectors([5, 2]) == z[[5, 2]]).all()


def test_save_load_and_clone(tmp_path):
    model = GraphAutoEncoder(model="vgae", val=0.1, **QUICK).fit(EDGES)
    model.save(tmp_path / "saved")
    loaded = GraphAutoEncoder.load(tmp_path / "saved")
    assert loaded.get_params() == model.get_params() == clone(model).get_params()
    assert (loaded.transform() == model.transform()).all()
    with pytest.raises(NotFittedError):
        clone(model).transform()
    with pytest.raises(biggae.UserError, match="not empty"):
        model.save(tmp_path / "saved")


@pytest.mark.parametrize("library", [pickle, joblib])
def test_a_pickled_copy_outlives_the_original(tmp_path, library):
    model = GraphAutoEncoder(**QUICK).fit(EDGES, nodes=NODES)
    expected = model.transform(), model.evaluate()
    with (tmp_path / "model").open("wb") as file:
        library.dump([model, clone(model)], file)
    shutil.rmtree(model.run_)
    with (tmp_path / "model").open("rb") as file:
        copy, unfitted = library.load(file)
    assert (copy.transform() == expected[0]).all() and copy.evaluate() == expected[1]
    assert not hasattr(unfitted, "run_")


def test_a_grid_search_prefers_the_model_that_trains():
    edges = communities(rows=2000)[0].select(["src", "dst"]).to_pandas()
    search = GridSearchCV(GraphAutoEncoder(preset="paper"), {"steps": [0, 60]}, cv=2).fit(edges)
    untrained, trained = search.cv_results_["mean_test_score"]
    assert untrained + 0.05 < trained < 0.95
    assert search.best_estimator_.score() == search.best_estimator_.evaluate()["val"]["auc"]
    with pytest.raises(biggae.UserError, match="both new"):
        search.score(edges)


def test_transform_takes_a_grown_graph():
    grown = pa.table({"src": np.append(SRC, 99), "dst": np.append(DST, 0)})
    assert GraphAutoEncoder(**QUICK).fit(EDGES).transform(grown).shape == (41, 8)


def test_the_libraries_of_the_objects_are_not_required():
    required = [line for line in requires("biggae") if "extra ==" not in line]
    assert any(line.startswith("pyarrow") for line in required)
    assert not any(line.startswith(("pandas", "polars", "networkx")) for line in required)
