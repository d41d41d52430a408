"""`--explain`'s paths, against all paths listed one by one."""

from collections import Counter, defaultdict
from math import prod

import numpy as np
import pytest

import biggae
from biggae.rerank.reasons import HUB
from tests.helpers import BUYS, HAS, KNOWS, shop


@pytest.fixture(scope="module", params=["one side", "directed", "typed"])
def explained(request, tmp_path_factory):
    """Answers, and each node's edges: the other end, relation, whether reversed, and weight."""
    rng, typed = np.random.default_rng(0), request.param == "typed"
    keys = [BUYS, KNOWS, HAS] if typed else [(None, None, None)]
    tables = {
        key: shop()[key if typed else BUYS].query("src < dst").sample(frac=0.4, random_state=0)
        for key in keys
    }
    tables = {key: table.assign(w=rng.uniform(0.1, 5, len(table))) for key, table in tables.items()}
    around = defaultdict(list)
    for (a, relation, b), table in tables.items():
        for u, v, weight in table.assign(w=table["w"] / table["w"].mean()).itertuples(False):
            around[a, u].append(((b, v), relation, False, weight))
            around[b, v].append(((a, u), relation, True, weight))
    output, directed = tmp_path_factory.mktemp("reasons") / "z", request.param != "one side"
    flags = {"weight": "w", "directed": directed, "dim": 8, "steps": 1}
    biggae.fit(tables if typed else tables[keys[0]], output, **flags)
    model = biggae.load(f"{output}.run")
    ask = {"relation": "buys"} if typed else {}
    return model.recommend(top=25, explain=True, **ask).to_pylist()[::7], around


def shortest_paths(around, start, end):
    """Of two or three edges, or of one in the other direction."""
    paths = [[edge] for edge in around[start]]
    for _ in range(3):
        if found := [path for path in paths if path[-1][0] == end]:
            return found
        paths = [[*path, edge] for path in paths for edge in around[path[-1][0]]]
    return []


def strength(around, path):
    inner = (sum(edge[3] for edge in around[node]) ** 0.5 for node, *_ in path[:-1])
    return prod(edge[3] for edge in path) / prod(inner)


def test_the_path_is_the_strongest_through_the_neighbour_that_leads_there_most(explained):
    (rows, around), lengths = explained, Counter()
    for row in rows:
        query, answer = ((row.get(f"{end}_type"), row[end]) for end in ("src", "dst"))
        paths = shortest_paths(around, query, answer)
        lengths[len(row["path"])] += 1
        assert len(row["path"]) == len(paths[0] if paths else [])
        assert answer not in zip(
            row.get("because_types") or [None] * 3, row["because"], strict=False
        )
        if len(row["path"]) < 2:
            continue
        through = Counter()
        for path in paths:
            through[path[0][0]] += strength(around, path)
        assert row["because"] == [node for (_, node), _ in through.most_common(3)]
        paths = [path for path in paths if path[0][0] == through.most_common(1)[0][0]]
        best = max(paths, key=lambda path: strength(around, path))
        assert row["path"] == [node for (_, node), *_ in best]
        assert row.get("path_types") in (None, [ntype for (ntype, _), *_ in best])
        assert row.get("path_relations") in (None, [edge[1] for edge in best])
        assert row.get("path_reversed") in (None, [edge[2] for edge in best])
    assert min(lengths[0], lengths[2], lengths[3]) > 5


def test_a_path_through_a_hub_is_found(tmp_path):
    edges = [(0, leaf) for leaf in range(1, HUB + 9)] + [(-1, 1), (-2, -1)]
    biggae.fit(edges, tmp_path / "z", dim=4, steps=1, val=0, test=0)
    model = biggae.load(tmp_path / "z.run")
    for query, answer, path in [
        (-1, 5, [1, 0, 5]),
        (5, -1, [0, 1, -1]),
        (5, 6, [0, 6]),
        (-2, 5, []),
    ]:
        found = model.recommend([query], candidates=[answer], explain=True)
        assert found["path"].to_pylist() == [path]
