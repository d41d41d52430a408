import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import StandardScaler

import biggae
from tests.helpers import all_ids, communities, feature_matrix, prepared, real

EDGES = [(0, 1), (1, 2), (2, 3)]
X = np.array([[1, 0, 2], [0, 0, -1], [3, 1, 0], [0, -2, 0]], np.float32)
ORDER = [2, 0, 3, 1]


def spark(row, dense):
    if dense:
        return {"type": 1, "size": None, "indices": None, "values": row.tolist()}
    places = np.flatnonzero(row)
    return {"type": 0, "size": 3, "indices": places.tolist(), "values": row[places].tolist()}


def lines(separator, header):
    return header + "".join(separator.join(map(str, [n, *X[n]])) + "\n" for n in ORDER)


WRITERS = {
    "list.parquet": lambda path: pq.write_table(pa.table({"id": ORDER, "f": list(X[ORDER])}), path),
    "wide.parquet": lambda path: pq.write_table(
        pa.table([*X[ORDER].T, ORDER, [5, 6, 7, 8]], ["a", "b", "c", "ID", "label"]), path
    ),
    "spark.parquet": lambda path: pq.write_table(
        pa.table({"id": ORDER, "f": [spark(X[n], n % 2) for n in ORDER]}), path
    ),
    "wide.csv": lambda path: path.write_text(lines(",", "id,a,b,c\n")),
    "bare.tsv": lambda path: path.write_text(lines("\t", "")),
    "lists.csv": lambda path: path.write_text(
        "id,f\n" + "".join(f'{n},"{X[n].tolist()}"\n' for n in ORDER)
    ),
    "x.npy": lambda path: np.save(path, X),
    "x.npz": lambda path: sparse.save_npz(path, sparse.csr_array(X)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_features_join_by_id_in_any_form_and_row_order(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert (feature_matrix(prepared(tmp_path / "g", EDGES, nodes=tmp_path / name)) == X).all()


def test_wide_sparse_features_stay_sparse(tmp_path):
    wide = np.hstack([X, np.zeros((4, 300), np.float32)])
    graph = prepared(tmp_path / "g", EDGES, nodes={"id": ORDER, "f": list(wide[ORDER])})
    assert graph.features(graph.transform).nnz == np.count_nonzero(X)
    assert (feature_matrix(graph) == wide).all()


def test_unlike_scales_and_categories_are_transformed_alike_for_new_nodes(tmp_path):
    numbers = {"age": [20, 30, 40, 70], "income": [1e4, 5e4, 2e4, 9e5]}
    nodes = {"id": [0, 1, 2, 3], **numbers, "town": ["b", "a", "b", "a"]}
    graph = prepared(tmp_path / "g", EDGES, nodes=nodes)
    scaler = StandardScaler().fit(np.array(list(numbers.values())).T)
    expected = np.c_[
        scaler.transform(np.array(list(numbers.values())).T), [0, 1, 0, 1], [1, 0, 1, 0]
    ]
    np.testing.assert_allclose(feature_matrix(graph), expected, atol=1e-5)

    newer = {"id": [8, 9], "town": ["c", "b"], "income": [0, 3e4], "age": [25, 99]}
    other = prepared(tmp_path / "other", [(8, 9)], nodes=newer, features="town,income,age")
    expected = np.c_[scaler.transform([[25, 0], [99, 3e4]]), [0, 0], [0, 1]]
    np.testing.assert_allclose(feature_matrix(other, graph.transform), expected, atol=1e-5)


@pytest.mark.parametrize("features", [None, "f*", "f1,f2", "2-3", "*"])
def test_labels_and_names_are_never_features(tmp_path, features):
    nodes = {
        "id": [0, 1, 2, 3],
        "f1": X[:, 0],
        "f2": X[:, 1],
        "kind": [1, 1, 2, 2],
        "n": list("aabb"),
    }
    graph = prepared(tmp_path / "g", EDGES, nodes=nodes, label="kind", names="n", features=features)
    assert (feature_matrix(graph) == X[:, :2]).all()
    stored = graph.nodes(graph.sides[0]).to_pydict()
    assert (stored["label"], stored["name"]) == (nodes["kind"], nodes["n"])


def test_every_id_is_a_node_and_those_never_trained_are_counted(tmp_path):
    graph = prepared(tmp_path / "g", [*EDGES, (7, 7)], nodes={"id": [9, 0]})
    assert all_ids(graph) == [0, 1, 2, 3, 7, 9]
    assert (graph.transform, graph.summary["nodes_without_training_edges"]) == (None, 2)


def test_missing_zero_fills_and_counts(tmp_path):
    nodes = {"id": [3, 0, 1], "f": [[1.0, 2.0], None, [None, 4.0]]}
    graph = prepared(tmp_path / "g", EDGES, nodes=nodes, missing="zero")
    assert feature_matrix(graph).tolist() == [[0, 0], [0, 4], [0, 0], [1, 2]]
    assert (graph.summary["missing_feature_rows"], graph.summary["missing_feature_values"]) == (
        1,
        3,
    )


@pytest.mark.parametrize(
    ("nodes", "flags", "message"),
    [
        ({"id": [0, 1, 2], "f": [1, 2, 3]}, {}, "no feature row for 1 .* such as 3"),
        ({"id": ORDER, "f": [1, np.nan, 3, 4]}, {}, "row 2, column 'f'.*NaN"),
        ({"id": ORDER, "f": [[1.0], [2.0], [1e300], [1.0]]}, {}, "row 3.*infinite"),
        ({"id": ORDER, "f": [[1], [2], [3], [1, 2]]}, {}, "row 4.*not 1 long"),
        ({"id": [0, 1, 2, 3, 1]}, {}, "row 5.*earlier row"),
        ({"key": ORDER, "f": ORDER}, {}, "no column 'id'"),
        ({"id": ORDER, "f": ORDER}, {"features": "g"}, "no column 'g'"),
        ({"id": ORDER, "label": ORDER}, {"features": "label"}, "never features"),
    ],
)
def test_a_bad_node_table_is_refused(tmp_path, nodes, flags, message):
    with pytest.raises(biggae.UserError, match=message):
        biggae.prepare(EDGES, tmp_path / "g", nodes=nodes, **flags)
    assert not list(tmp_path.iterdir())


def test_two_sides_have_their_own_ids_and_features(tmp_path):
    edges = {"user": [7, 7, 8], "item": ["7", "x", "x"]}
    items = {"id": ["x", "7"], "text": [[1.0, 2.0], [3.0, 4.0]]}
    graph = prepared(tmp_path / "g", edges, bipartite=True, dst_nodes=items)
    assert (all_ids(graph), graph.summary["edges"]) == ([7, 8, "7", "x"], 3)
    assert feature_matrix(graph).tolist() == [[0, 0], [0, 0], [3, 4], [1, 2]]


def test_the_linqs_archive(tmp_path):
    graph = prepared(tmp_path / "g", real("wild/cora.tgz"), nodes=real("wild/cora.tgz"))
    assert (graph.num_nodes, graph.summary["features"]) == (2708, 1433)
    assert len(graph.nodes(graph.sides[0])["label"].unique()) == 7


@pytest.mark.parametrize(
    "genres",
    [
        ["Action|Comedy", "Comedy", ""],
        ["Action, Comedy", "Comedy", None],
        ["['Action', 'Comedy']", "['Comedy']", "[]"],
        [["Comedy", "Action"], ["Comedy"], None],
    ],
)
def test_tags_become_a_feature_each(tmp_path, genres):
    nodes = {"id": [2, 1, 3], "genres": genres}
    graph = prepared(tmp_path / "g", [(1, 2), (2, 3)], nodes=nodes, tags="genres")
    assert feature_matrix(graph).tolist() == [[0, 1], [1, 1], [0, 0]]
    later = prepared(
        tmp_path / "h",
        [(1, 2)],
        nodes={"id": [1, 2], "genres": ["Horror|Comedy", "Noir"]},
        tags="genres",
    )
    assert feature_matrix(later, graph.transform).tolist() == [[0, 1], [0, 0]]


def test_text_is_scikit_learns_tf_idf_and_new_nodes_get_the_same(tmp_path, capsys):
    rng = np.random.default_rng(0)
    titles = [" ".join(f"Wörd{n}" for n in rng.integers(300, size=6)) for _ in range(220)]
    nodes = pa.table({"id": range(220), "title": titles, "genres": ["a|b", "b"] * 110})
    flags = {"text": "title", "names": "title"}
    graph = prepared(tmp_path / "g", communities()[0], nodes=nodes[:200], **flags)
    assert "--tags genres" in capsys.readouterr().err and graph.transform["sparse"]
    later = prepared(tmp_path / "h", communities()[0], nodes=nodes, **flags)
    expected = (
        TfidfVectorizer(min_df=2, strip_accents="unicode").fit(titles[:200]).transform(titles)
    )
    assert feature_matrix(later, graph.transform)[:, 2:] == pytest.approx(
        expected.toarray(), abs=1e-4
    )
    biggae.train(graph.path, tmp_path / "run", dim=8, steps=1)
    assert len(biggae.load(tmp_path / "run", graph=later.path).similar([219])) == 10
