"""Direction and relations: the graph, training and evaluation, against brute force."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from pytest import approx
from sklearn.metrics import roc_auc_score
from torch.nn.functional import normalize, softplus
from torch.testing import assert_close

import biggae
from biggae.graph.folder import Graph
from biggae.metrics.heldout import HeldOut
from biggae.runs.embedding import EmbeddingCache
from biggae.runs.folder import Run
from tests.helpers import (
    all_ids,
    assert_learned,
    cli,
    embedded_bytes,
    finish,
    needs_dgl,
    prepared,
    refusal,
    torchrun,
    trainer_for,
    triples,
)

KINDS = ["directed", "triples", "symmetric", "two-sided"]
SPLITS = "train", "val", "test"


def stored(graph, *splits):
    ids, names = all_ids(graph), graph.relations or [None]
    edges = np.hstack([graph.pairs(split) for split in splits or SPLITS])
    return [(ids[a], ids[b], names[r]) for a, b, r in edges.T]


def score_matrices(run, relation):
    """Sources × targets, from the vectors that `embed` writes."""
    table = biggae.load(run, edges="train").embeddings(relation=relation)
    z = np.array(table["embedding"].to_pylist(), np.float64)
    sides = np.array(table["side"]) if "side" in table.column_names else None
    return z @ z.T if sides is None else z[sides == "src"] @ z[sides == "dst"].T


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"directed": True}, {("a", "b", None), ("b", "a", None)}),
        ({"relation": "r"}, {("a", "b", "x"), ("a", "b", "y")}),
        (
            {"relation": "r", "directed": True},
            {("a", "b", "x"), ("b", "a", "x"), ("a", "b", "y"), ("c", "c", "y")},
        ),
    ],
)
def test_which_rows_are_one_edge(tmp_path, flags, expected):
    (path := tmp_path / "e.csv").write_text("src,r,dst\na,x,b\nb,x,a\na,y,b\na,y,b\nc,y,c\n")
    found = stored(prepared(tmp_path / "g", path, src="src", dst="dst", val=0, test=0, **flags))
    assert len(found) == len(expected) and set(found) == expected


@pytest.mark.parametrize(
    ("name", "text", "column"),
    [
        ("t.tsv", "a\tx\tb\nb\ty\tc\n", "2"),
        ("t.sif", "a x b\nb y c\n", "interaction"),
        ("t.csv", "tail,kind,head\nb,x,a\nc,y,b\n", "kind"),
    ],
)
def test_triples_in_the_forms_that_people_keep(tmp_path, name, text, column):
    (tmp_path / name).write_text(text)
    graph = prepared(tmp_path / "g", tmp_path / name, directed=True, relation=column, val=0, test=0)
    assert stored(graph) == [("a", "b", "x"), ("b", "c", "y")]


@needs_dgl
def test_a_dgl_graphs_edge_types_are_its_relations(tmp_path):
    import dgl

    edges = {("drug", "treats", "ill"): ([0, 1], [1, 1]), ("ill", "needs", "drug"): ([0], [1])}
    as_one_type = {"directed": True, "one_side": True, "val": 0, "test": 0}
    graph = prepared(tmp_path / "g", dgl.heterograph(edges), **as_one_type)
    assert set(stored(graph)) == {
        ("drug:0", "ill:1", "treats"),
        ("drug:1", "ill:1", "treats"),
        ("ill:0", "drug:1", "needs"),
    }
    graph = prepared(tmp_path / "two", dgl.heterograph(edges), bipartite=True, val=0, test=0)
    assert set(stored(graph)) == {(0, 1, "treats"), (1, 1, "treats"), (1, 0, "needs")}


def test_prepare_mentions_direction_and_counts_twins(tmp_path):
    edges = triples(nodes=64, rows=1500)[0]
    pa.csv.write_csv(edges, path := tmp_path / "e.csv")
    assert "--directed" in cli("prepare", path, "-o", tmp_path / "plain").stderr
    both = pa.concat_tables(
        [edges, edges.rename_columns({"src": "dst", "dst": "src"}).select(edges.column_names)]
    )
    pa.csv.write_csv(both, path)
    assert "--directed" not in cli("prepare", path, "-o", tmp_path / "both").stderr
    said = cli("prepare", path, "-o", tmp_path / "g", "--directed", "--relation=kind").stderr
    graph = Graph.open(tmp_path / "g")
    trained = {(a, b) for a, b, _ in stored(graph, "train")}
    twins = sum((b, a) in trained for a, b, _ in stored(graph, "test"))
    assert twins > 50 and f"{twins} test edges have their reverse in training" in said


@pytest.mark.parametrize("kind", KINDS[1:])
def test_negatives_are_non_edges_that_the_relation_could_take(typed_graphs, kind):
    graph = typed_graphs[kind]
    edges, train = set(stored(graph)), stored(graph, "train")
    if kind == "symmetric":
        edges, train = ({*own, *((b, a, r) for a, b, r in own)} for own in (edges, train))
    heads, tails = ({(edge[end], edge[2]) for edge in train} for end in (0, 1))
    negatives = stored(graph, "test_negatives")
    assert len(negatives) > 100 and not edges & set(negatives)
    assert all((a, r) in heads and (b, r) in tails for a, b, r in negatives)


def typed_adjacency(graph, hidden=()):
    """Kinds × nodes × nodes."""
    a, types = torch.zeros(graph.schema.num_etypes, graph.num_nodes, graph.num_nodes), graph.schema
    for u, v, r in graph.pairs("train").T:
        a[types.etype(r, 0), u, v] = a[types.etype(r, 1), v, u] = 1
    for kind, u, v in hidden:
        a[kind, u, v] = a[types.reverse(kind), v, u] = 0
    return a


@pytest.mark.parametrize("kind", ["triples", "symmetric"])
def test_a_batch_hides_its_own_edges_and_no_others(typed_graphs, kind):
    graph = typed_graphs[kind]
    batch = trainer_for(graph, {"smoothing": 0}, dim=8, fanout="-1", batch_size=200).sampler.batch(
        0
    )
    nodes, etypes, messages = batch.edges.seeds, batch.edges.etypes[:200], batch.subgraph.blocks[-1]
    src, dst = nodes[batch.edges.src], nodes[batch.edges.dst]
    left = typed_adjacency(graph, zip(etypes, src, dst, strict=True))
    found, columns = torch.zeros(len(left) + 1, *left.shape[1:]), messages.entries.columns
    edges = messages.as_edges(columns, columns)
    found[edges.etypes, nodes[edges.outputs], edges.nodes] = 1
    assert found[:-1, nodes].equal(left[:, nodes])
    counts = left.sum(dim=2)
    assert batch.negatives.degrees.equal(counts[:, nodes[batch.negatives.rows[0]]])
    assert batch.edges.etype_degrees[0, len(src) :].equal(counts[etypes, src])
    assert batch.edges.etype_degrees[1, : len(src)].equal(counts[etypes, dst])


def test_the_weighted_pool_estimates_a_sum_over_all_nodes(typed_graphs):
    graph, counts = (
        typed_graphs["triples"],
        dict.fromkeys(["negatives", "hub_negatives", "etype_negatives"], 8),
    )
    source, degrees = (
        trainer_for(graph, counts | {"smoothing": 0}, dim=4).sampler,
        graph.adjacency("train").degrees,
    )
    sums = [
        b.negatives.weights[0].numpy() @ degrees[b.edges.seeds[b.negatives.rows[0]]] ** 2
        for b in map(source.batch, range(200))
    ]
    assert np.mean(sums) == approx(np.sum(degrees**2), rel=0.02)


def test_the_encoder_is_its_formula(typed_runs):
    run = Run.open(typed_runs["triples"])
    weights, a = run.weights(), typed_adjacency(run.graph)
    scale, table = (a.sum(dim=(0, 2)) + 1).rsqrt(), weights["table"]
    messages = weights["relation_messages"].flatten(0, 1)[:, None] * (
        (scale[:, None] * a * scale) @ table
    )
    expected = normalize(
        messages.sum(dim=0) + (scale[:, None] ** 2 + run.preset.self_weight) * table
    )
    assert_close(normalize(EmbeddingCache(run).first_stage("train").z), expected)
    assert weights["relation_messages"].std(dim=(0, 1)).min() > 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_filtered_ranks_equal_brute_force(typed_runs, monkeypatch, kind):
    monkeypatch.setattr("biggae.metrics.ranks.CANDIDATES_AT_ONCE", 70)
    monkeypatch.setattr("biggae.runs.embedding.EmbeddingCache.before_test", lambda cache: cache)
    graph, found = Run.open(typed_runs[kind]).graph, biggae.evaluate(typed_runs[kind])["test"]
    first, ranks = graph.sides[-1].start, []
    known = {(a, b - first, r) for split in SPLITS for a, b, r in graph.pairs(split).T}
    known |= {(b, a, r) for a, b, r in known} if kind == "symmetric" else set()
    scores = [score_matrices(typed_runs[kind], name) for name in graph.relations or [None]]
    loops = kind in ("triples", "two-sided")
    for a, b, r in graph.pairs("test").T - [0, first, 0]:
        tails, heads = (
            [(a, n) for n in range(scores[r].shape[1])],
            [(n, b) for n in range(len(scores[r]))],
        )
        for rivals in (tails, heads):
            others = [
                scores[r][p] for p in rivals if (*p, r) not in known and (loops or p[0] != p[1])
            ]
            ranks.append((r, 1 + np.sum(others > scores[r][a, b])))
    relations, ranks = np.array(ranks).T
    assert found["mrr"] == approx(np.mean(1 / ranks), abs=5e-4)
    for k in (1, 3, 10):
        assert found[f"hits@{k}"] == approx(np.mean(ranks <= k), abs=5e-3)
    by_relation = [np.mean(1 / ranks[relations == r]) for r in range(len(graph.relations))]
    assert [row["mrr"] for row in found["by_relation"]] == approx(by_relation, abs=1e-3)


def test_existence_and_direction_equal_scikit_learns(typed_runs, tmp_path):
    run = typed_runs["directed"]
    graph, found, scores = Run.open(run).graph, biggae.evaluate(run), score_matrices(run, None)
    held, degrees = HeldOut.of(graph, "test"), typed_adjacency(graph).sum(dim=2).numpy() + 0.5

    def auc(scores, edges, others):
        return roc_auc_score(
            np.repeat([1, 0], [edges.shape[1], others.shape[1]]),
            scores[*np.hstack([edges, others])[:2]],
        )

    for own, result in (
        (scores, found["test"]),
        (np.outer(*degrees), found["baselines"]["preferential_attachment"]),
    ):
        assert result["auc"] == approx(auc(own, *held.warm), abs=1e-3)
        assert result["auc_direction"] == approx(auc(own, *held.direction), abs=1e-3)
    assert (
        found["test"]["auc_direction"]
        > 0.75
        > 0.65
        > found["baselines"]["untrained"]["auc_direction"]
    )
    biggae.embed(run, tmp_path / "z", edges="train")
    assert biggae.evaluate(run, embeddings=tmp_path / "z")["test"]["mrr"] == approx(
        found["test"]["mrr"], abs=1e-3
    )


@pytest.mark.parametrize("kind", KINDS)
def test_training_learns_what_each_relation_leads_to(typed_runs, kind):
    assert_learned(typed_runs[kind])
    found = biggae.evaluate(typed_runs[kind])
    assert all(found["test"]["auc"] > own["auc"] + 0.02 for own in found["baselines"].values())


@pytest.mark.parametrize(
    "flags", [{"directed": True}, {"directed": True, "relation": "r"}, {"relation": "r"}]
)
@pytest.mark.parametrize("nodes", [1500, 15_000])
def test_a_random_graph_scores_as_chance(tmp_path, flags, nodes):
    src, dst, r = np.random.default_rng(7).integers([[nodes], [nodes], [3]], size=(3, 24_000))
    edges = pa.table({"src": src, "dst": dst, "r": r})
    graph = prepared(tmp_path / "g", edges, val=0.02, test=0.25, **flags)
    biggae.train(graph.path, tmp_path / "run", dim=8, steps=16)
    held, triples = (
        HeldOut.of(graph, "test"),
        EmbeddingCache(Run.open(tmp_path / "run")).scorer("train"),
    )
    scores = [triples.pairs(*pairs) for pairs in (*held.warm, *held.direction)]
    for edges, others in filter(lambda pair: len(pair[0]), (scores[:2], scores[2:])):
        found = roc_auc_score(
            np.repeat([1, 0], [len(edges), len(others)]), np.append(edges, others)
        )
        assert found == approx(0.5, abs=0.04)


def test_resume_ranks_and_init_from(typed_graphs, tmp_path):
    graph, flags = typed_graphs["triples"], {"dim": 12, "model": "vgae"}
    for name, stops in {"whole": [20], "parts": [7, 20]}.items():
        for steps in stops:
            biggae.train(graph.path, tmp_path / name, steps=steps, **flags)
    assert (
        len({embedded_bytes(tmp_path / name, relation="treats") for name in ("whole", "parts")})
        == 1
    )
    command = (
        "train",
        graph.path,
        "-o",
        tmp_path / "parts",
        "--dim=12",
        "--model=vgae",
        "--steps=150",
    )
    assert "resuming from step 20" in finish(torchrun(2, "-m", "biggae", *command)).stderr
    assert_learned(tmp_path / "parts")

    edges = triples(seed=1)[0]
    renamed = pa.array([{"causes": "alters"}.get(name, name) for name in edges["kind"].to_pylist()])
    later = prepared(
        tmp_path / "later",
        edges.set_column(2, "kind", renamed),
        split_seed=1,
        directed=True,
        relation="kind",
    )
    biggae.train(later.path, tmp_path / "next", init_from=tmp_path / "parts", steps=0)
    before, after = (
        Run.open(tmp_path / name).weights()["relation_cross"] for name in ("parts", "next")
    )
    assert later.relations[0] == "alters" and before.any()
    assert_close(after, torch.cat([before.mean(dim=0, keepdim=True), before[1:]]))
    assert biggae.evaluate(tmp_path / "next")["test_edges_left_out"] > 0
    assert (
        len(biggae.load(tmp_path / "parts", graph=later.path).recommend([3], relation="alters"))
        == 10
    )


@needs_dgl
def test_a_users_layers_see_the_kinds(typed_graphs, tmp_path):
    from dgl import ETYPE
    from dgl.nn import RelGraphConv

    class Rgcn(torch.nn.Module):
        def __init__(self, in_dim, out_dim):
            super().__init__()
            self.layers = torch.nn.ModuleList([RelGraphConv(in_dim, out_dim, 7, self_loop=False)])

        def layer(self, index, block, h):
            return self.layers[index](block, h, block.edata[ETYPE])

    biggae.train(typed_graphs["triples"].path, tmp_path, encoder=Rgcn, dim=9, steps=30)
    assert_learned(tmp_path, Rgcn)
    assert (
        len(biggae.load(tmp_path, encoder=Rgcn).recommend([2], relation="treats", explain=True))
        == 10
    )


def test_combinations_that_make_no_sense_are_refused_by_name(
    typed_graphs, typed_runs, runs, tmp_path
):
    graph, run, out = typed_graphs["triples"].path, typed_runs["triples"], ("-o", tmp_path / "out")
    for command, cause in {
        ("prepare", graph / "train.parquet", "--relation=kind"): "give --relation one of",
        ("train", graph, "--preset=paper"): "--preset paper",
        ("train", graph, "--init-from", typed_runs["directed"]): "has --relation",
        ("match", run): "give --relation",
        ("recommend", run): "give --relation",
        ("recommend", run, "--relation=treat"): "the nearest are 'treats'",
        ("embed", run, "--side=src"): "--side needs --relation",
        ("embed", runs["bare"], "--relation=treats"): "prepared with --relation",
    }.items():
        assert cause in refusal(*command, *out)
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("relation", [None, "kind"])
@pytest.mark.parametrize("each", [None, 7])
def test_given_negatives_rank_as_benchmarks_define_it(tmp_path, relation, each):
    edges, rng = triples()[0].select(["src", "dst", "kind"]).to_pandas(), np.random.default_rng(0)
    test = edges[:60]
    negatives = test.loc[test.index.repeat(each)] if each else edges[60:161]
    negatives = negatives.assign(dst=rng.integers(160, size=len(negatives)))
    given = {"test_edges": test, "test_negatives": negatives, "directed": True}
    found = biggae.fit(edges, tmp_path / "z", relation=relation, dim=8, steps=4, k="3", **given)
    model = biggae.load(tmp_path / "z.run", edges="train")
    positive, negative = (model.score(own)["score"].to_numpy() for own in (test, negatives))
    meets = test["kind"].to_numpy()[:, None] == negatives["kind"].to_numpy() if relation else True
    meets = test.index.to_numpy()[:, None] == negatives.index.to_numpy() if each else meets
    above, level = (
        (meets & beats(negative, positive[:, None])).sum(1)
        for beats in (np.greater, np.greater_equal)
    )
    ranks = 1 + (above + level) / 2
    assert found["test"]["mrr_given"] == approx(np.mean(1 / ranks))
    assert found["test"]["hits@3_given"] == approx(np.mean(ranks <= 3 if each else level < 3))
    assert (
        "mrr_given" in found["baselines"]["untrained"]
        and "given" in cli("evaluate", tmp_path / "z.run").stdout
    )


def test_an_auc_that_no_pair_measures_is_not_printed(tmp_path):
    edges = {"src": [0, 1, 2, 3], "dst": [1, 2, 3, 0], "r": list("aaaa")}
    unseen = {"src": [0], "dst": [2], "r": ["b"]}
    graph = prepared(tmp_path / "g", edges, relation="r", val_edges=unseen, test=0)
    found = cli("train", graph.path, "-o", tmp_path / "run", "--steps=2", "--dim=4", "--json")
    assert "MRR" in found.stderr and "AUC" not in found.stderr and '"auc"' not in found.stdout
    assert not any("val_auc" in row for row in Run.open(tmp_path / "run").metrics())


@pytest.mark.parametrize("kind", KINDS[1::2])
def test_evaluate_shows_its_progress(typed_runs, monkeypatch, kind):
    monkeypatch.setattr("biggae.console.PLAIN_LINE_SECONDS", 1e-9)
    monkeypatch.setattr("biggae.metrics.ranks.CANDIDATES_AT_ONCE", 40)
    shares = re.findall(r"rank: +(\d+)%", cli("evaluate", typed_runs[kind]).stderr)
    assert len(set(shares)) > 3 and max(map(int, shares)) == 100


@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_is_its_formula(typed_graphs, tmp_path, kind):
    """Dense maths, one edge end at a time, with a pool that holds some nodes twice."""
    graph, pools = (
        typed_graphs[kind],
        dict.fromkeys(["negatives", "hub_negatives", "etype_negatives"], 30),
    )
    if kind == "triples":  # with self loops
        edges = triples()[0].to_pandas()
        edges.loc[:600, "dst"] = edges["src"]
        graph = prepared(tmp_path / "g", edges, directed=True, relation="kind")
    trainer = trainer_for(graph, pools | {"smoothing": 0}, dim=9, batch_size=25)
    batch, decoder, types = trainer.sampler.batch(0), trainer.model.decoder, graph.schema
    torch.manual_seed(0)
    for parameter in decoder.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    nodes, pool, pairs, t = (
        batch.edges.seeds,
        batch.negatives.rows[0],
        batch.edges,
        decoder.temperature,
    )
    z = normalize(torch.randn(len(nodes), 8)).requires_grad_()
    hidden = zip(batch.edges.etypes[:25], nodes[pairs.src], nodes[pairs.dst], strict=True)
    counts = typed_adjacency(graph, hidden).sum(dim=2)[:, nodes]

    def terms(kind):
        own, slopes = counts[kind], decoder.relation_slopes.flatten(0, 1)[kind]
        inputs = (
            own.log1p(),
            own.clamp(max=1),
            counts[types.reverse(kind)].log1p(),
            counts.sum(0).log1p(),
        )
        return slopes @ torch.stack(inputs)

    def operator(kind, columns):
        relation, end = divmod(kind, 2 - types.symmetric)
        diagonal = decoder.relation_diagonal[relation, columns].diag()
        if types.symmetric:
            return diagonal**2
        matrix = diagonal + decoder.relation_cross[relation, columns].diag().flip(0)
        return matrix.T if end else matrix

    weights = torch.ones(25) if pairs.weights is None else pairs.weights
    expected = 0
    for columns in decoder.columns:
        part = z[:, columns]
        for *edge, own, weight in zip(
            pairs.src, pairs.dst, batch.edges.etypes[:25].tolist(), weights, strict=True
        ):
            for (u, v), k in ((edge, own), (edge[::-1], types.reverse(own))):
                query, asking, answering = (
                    part[u] @ operator(k, columns),
                    terms(k),
                    terms(types.reverse(k)),
                )
                logits = part @ query / t + answering
                rivals = (pool != u) & (pool != v)
                if graph.bipartite:
                    is_src = batch.edges.seeds < graph.schema.src.stop
                    rivals &= is_src[pool] == is_src[v]
                mass = (batch.negatives.weights[0] * logits[pool].exp())[rivals].sum()
                expected += (
                    weight * softplus(mass.log() - logits[v]) + 0.07 * query.square().sum() / t
                )
                if kind == "triples" and u != v:  # where a node may be its own answer
                    expected += softplus(logits[u] - logits[v])
                if kind == "directed":
                    reverse = (
                        part[v] @ operator(k, columns) @ part[u] / t + asking[v] + answering[u]
                    )
                    expected += softplus(reverse - logits[v] - asking[u])
    found = decoder.loss(
        [z[:, columns] for columns in decoder.columns], batch.edges, batch.negatives, None
    )
    assert len(pool.unique()) < len(pool)
    results = [
        [loss, *torch.autograd.grad(loss, [z, *decoder.parameters()])]
        for loss in (found, expected / 50)
    ]
    assert_close(*results, rtol=1e-3, atol=1e-4)


def test_only_edges_whose_reverse_is_in_no_split_judge_direction(tmp_path):
    edges = np.random.default_rng(1).integers(20, size=(2, 300))
    graph = prepared(tmp_path / "g", edges, directed=True, val=0.2, test=0.3)
    known = {edge[:2] for edge in stored(graph)}
    expected = [[a, b] for a, b, _ in stored(graph, "test") if (b, a) not in known]
    assert HeldOut.of(graph, "test").direction.edges[:2].T.tolist() == expected
