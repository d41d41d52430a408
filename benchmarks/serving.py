"""A loaded model on gowalla-checkins: how soon it answers, histories, and what its lists cover."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from scipy.sparse import csr_matrix

import biggae
from benchmarks.checkins import PLACES, USERS, K, fitted_als, judged, lists_of, matrix_of
from benchmarks.harness import WORK, Results, Row, markdown_table, run_parts
from benchmarks.runs import default_run, graph_of

RESULTS = Results("serving")
NEW_USERS, HISTORY = 3000, 5
POPULARITIES = (0, 0.25, 0.5, 0.75, 1, 1.5, 2.5)


def _models() -> dict[str, biggae.TrainedModel]:
    pair = biggae.load(default_run(graph_of("gowalla-checkins", 0), 0, "pair")[0])
    return {"dot": replace(pair, scorer=pair.scorer.first_stage), "pair": pair}


def latency() -> str:
    """One user's top 10: the median of 300 calls of each kind, interleaved."""

    def measure() -> Row:
        models, rng = _models(), np.random.default_rng(0)
        users, places = np.split(models["dot"].z.numpy(), [USERS])

        def bare(user: int) -> np.ndarray:
            scores = places @ users[user]
            best = np.argpartition(scores, -10)[-10:]
            return best[np.argsort(-scores[best])]

        def by_history(model: biggae.TrainedModel, _: int) -> object:
            return model.recommend(history=[(-1, p) for p in rng.integers(PLACES, size=HISTORY)])

        ways: dict[str, Callable] = {"numpy's product and selection": bare}
        for name, model in models.items():
            ways[f"`{name}`, a known user"] = model.recommend
            ways[f"`{name}`, a history of {HISTORY}"] = partial(by_history, model)
        times: dict[str, list[float]] = {way: [] for way in ways}
        for user in rng.integers(USERS, size=300).tolist():
            for way in rng.permutation(list(ways)):
                started = time.perf_counter()
                ways[way](user)
                times[way].append(1000 * (time.perf_counter() - started))
        return {"ms": {way: statistics.median(own) for way, own in times.items()}}

    found = RESULTS.once(measure, part="latency")["ms"]
    floor = next(iter(found.values()))
    return markdown_table(
        ["", "ms"], [[w, f"{t:.2f} ({t / floor:.2f}×)"] for w, t in found.items()]
    )


def histories() -> str:
    """Users left out of training give 5 of their places. Recall@20 of all their others."""

    def measure() -> Row:
        train, rng = matrix_of("train"), np.random.default_rng(0)
        new = np.sort(rng.permutation(USERS)[:NEW_USERS])
        others = train[np.setdiff1d(np.arange(USERS), new)]
        places = np.concatenate([rng.permutation(train[user].indices)[:HISTORY] for user in new])
        rows = np.arange(NEW_USERS).repeat(HISTORY)
        given = csr_matrix((np.ones(len(rows), np.float32), (rows, places)), (NEW_USERS, PLACES))
        wanted = (train + matrix_of("test"))[new] - given
        wanted.eliminate_zeros()
        with TemporaryDirectory(dir=WORK) as folder:
            graph, run = Path(folder, "graph"), Path(folder, "run")
            biggae.prepare(
                np.stack(others.nonzero()),
                graph,
                bipartite=True,
                test=0,
                dst_nodes={"id": np.arange(PLACES)},
            )
            biggae.train(graph, run)
            model = biggae.load(run)
        history = np.stack([rows + USERS, places])
        popular = np.argsort(-others.getnnz(axis=0))[: K + HISTORY]
        lists = {
            "most popular": np.array(
                [popular[~np.isin(popular, own.indices)][:K] for own in given]
            ),
            "ALS, recalculated user": fitted_als(others, 0, torch.get_num_threads()).recommend(
                np.arange(NEW_USERS), given, K, recalculate_user=True
            )[0],
            "`--history`": lists_of(model.recommend(history=history, top=K)),
            "`--history --popularity 1`": lists_of(
                model.recommend(history=history, top=K, popularity=1)
            ),
        }
        return {"lists": {name: judged(own, wanted) for name, own in lists.items()}}

    found = RESULTS.once(measure, part="histories")["lists"]
    lines = [
        [name, f"{row['recall']:.3f}", f"{row['coverage']:.3f}"] for name, row in found.items()
    ]
    return markdown_table(["", "Recall@20", "coverage"], lines)


def coverage() -> str:
    """Recall@20 and the share of places in anyone's list, as `--popularity` varies."""
    from matplotlib.figure import Figure

    def measure() -> Row:
        train, test, model = matrix_of("train"), matrix_of("test"), _models()["dot"]
        found = {
            str(x): judged(lists_of(model.recommend(top=K, popularity=x)), test)
            for x in POPULARITIES
        }
        als = fitted_als(train, 0, torch.get_num_threads()).recommend(np.arange(USERS), train, K)[0]
        return {"lists": found | {"ALS": judged(als, test)}}

    found = RESULTS.once(measure, part="coverage")["lists"]
    points = np.array([[row["coverage"], row["recall"]] for row in found.values()])
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    panel = figure.subplots()
    panel.plot(*points[:-1].T, "o-", label="biggae, by --popularity")
    panel.plot(*points[-1], "s", label="implicit's ALS")
    for name, point in zip(POPULARITIES, points, strict=False):
        panel.annotate(str(name), point, xytext=(4, 4), textcoords="offset points")
    panel.set(xlabel="share of the places that are recommended", ylabel="Recall@20", xlim=(0, 1))
    panel.margins(y=0.15)
    panel.legend(frameon=False, loc="lower center")
    figure.savefig(RESULTS.path.with_name("coverage.png"), dpi=100)
    lines = [
        [name, f"{row['recall']:.3f}", f"{row['coverage']:.3f}"] for name, row in found.items()
    ]
    return markdown_table(["`--popularity`", "Recall@20", "coverage"], lines)


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, latency, histories, coverage)
