"""Logs with times, with default flags: what comes next, what comes again, and the nightly update.

It needs BIGGAE_DATA. Lists are judged here, on events that biggae is never given.
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import biggae
from benchmarks.commands import alone, watched
from benchmarks.harness import WORK, Results, Row, data_folder, markdown_table, run_parts
from benchmarks.runs import trained
from biggae.cli import commands

RESULTS = Results("logs")
SEEDS, TOP = range(3), 20
FLAGS: dict[str, Row] = {
    "amazon-beauty": {"bipartite": True},
    "collegemsg": {"directed": True, "repeats": True},
    "dgb-wikipedia": {"bipartite": True, "repeats": True},
    "a generated shop": {"bipartite": True},
}
SHOP_USERS, SHOP_ITEMS, SHOP_EVENTS, SHELF = 700_000, 300_000, 6_000_000, 100
MOST_JUDGED = 25_000


def shop(users: int = SHOP_USERS, items: int = SHOP_ITEMS, events: int = SHOP_EVENTS) -> Any:
    """Each user moves along the shelves, and now and then begins somewhere else."""
    rng = np.random.default_rng(0)
    src = np.sort((users * rng.random(events) ** 1.3).astype(int))
    times = rng.random(events)
    times = times[np.lexsort([times, src])]
    begins = (np.diff(src, prepend=-1) > 0) | (rng.random(events) < 0.15)
    visit, moved = begins.cumsum() - 1, (rng.random(events) < 0.3).cumsum()
    shelves = items // SHELF
    shelf = (shelves * rng.random(visit[-1] + 1) ** 1.5).astype(int)[visit]
    shelf = (shelf + moved - moved[begins][visit]) % shelves
    dst = shelf * SHELF + (SHELF * rng.random(events) ** 2).astype(int)
    found = pd.DataFrame({"src": src, "dst": dst, "time": times})
    return found.sort_values("time").drop_duplicates(["src", "dst"])


def events_of(name: str) -> pd.DataFrame:
    """Oldest first."""
    if name == "a generated shop":
        return shop()
    table = pd.read_parquet(data_folder(name) / "edges.parquet")
    return table.rename(columns={"position": "time"}).sort_values("time", kind="stable")


def cut(events: pd.DataFrame, share: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    """So many of the events, and the next of each source that has one among them."""
    past, later = events[: round(share * len(events))], events[round(share * len(events)) :]
    following = later[later.src.isin(past.src)].drop_duplicates("src")
    return past[["src", "dst", "time"]], following[["src", "dst"]][:MOST_JUDGED]


def split_of(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    if name != "amazon-beauty":
        return cut(events := events_of(name), 0.85)
    is_last = (events := events_of(name)).split == "test"
    return events[~is_last][["src", "dst", "time"]], events[is_last][["src", "dst"]]


def judged(lists: pd.DataFrame, following: pd.DataFrame) -> Row:
    ranks, count = lists.merge(following, on=["src", "dst"])["rank"], len(following)
    found = {"hr": (ranks <= 10).sum(), "ndcg": ((ranks <= 10) / np.log2(1 + ranks)).sum()}
    found["mrr"] = ((ranks <= TOP) / ranks).sum()
    return {name: float(value / count) for name, value in found.items()}


def of_model(run: Path, following: pd.DataFrame, **settings: Any) -> Row:
    lists = biggae.load(run, **settings).recommend(following.src.to_numpy(), top=TOP)
    return judged(lists.to_pandas(), following)


def again(past: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Each source's own nodes by their `last` event or their `count`."""
    pairs = past.assign(last=np.arange(len(past))).groupby(["src", "dst"], as_index=False)
    lists = pairs.agg(last=("last", "max"), count=("last", "size")).sort_values(by, ascending=False)
    return lists.assign(rank=lists.groupby("src").cumcount() + 1)


def shuffled(past: pd.DataFrame, seed: int) -> pd.DataFrame:
    return past.assign(time=np.random.default_rng(seed).permutation(past.time.to_numpy()))


def _mean(measure: Callable[[int], Row], fields: list[str], **key: Any) -> list[str]:
    rows = [RESULTS.once(partial(measure, seed), **key, seed=seed) for seed in SEEDS]
    columns = ([row[field] for row in rows] for field in fields)
    return [f"{np.mean(values):.4f} ± {np.std(values, ddof=1):.4f}" for values in columns]


def _measure(name: str, preparing: Row, training: Row, shuffle: bool, seed: int) -> Row:
    past, following = split_of(name)
    past = shuffled(past, seed) if shuffle else past
    with trained(past, FLAGS[name] | {"time": "time"} | preparing, seed, **training) as run:
        return of_model(run, following)


WAYS: dict[str, tuple[Row, Row, bool]] = {
    "times shuffled": ({}, {}, True),
    "untrained": ({}, {"steps": 0}, False),
    "default": ({}, {}, False),
    "`--decoder pair`": ({}, {"decoder": "pair"}, False),
}


def beauty() -> str:
    """amazon-beauty: each user's last item among all items."""
    by_source = {"split_by": "source"}
    ways: dict[str, tuple[Row, Row, bool]] = {"no `--time`": ({"time": None}, {}, False)} | WAYS
    ways["`--split-by source`"] = by_source, {}, False
    ways["`--split-by source --decoder pair`"] = by_source, {"decoder": "pair"}, False
    lines = [
        [
            way,
            *_mean(
                partial(_measure, "amazon-beauty", *how), ["hr", "ndcg"], part="beauty", way=way
            ),
        ]
        for way, how in ways.items()
    ]
    return markdown_table(["", "HR@10", "NDCG@10"], lines)


def repeats() -> str:
    """Each source's next event after the first 85%: MRR of the top 20."""
    names, lines = ["collegemsg", "dgb-wikipedia"], []
    for way, by in {
        "most frequent first": ["count", "last"],
        "most recent first": ["last"],
    }.items():
        splits = map(split_of, names)
        lines.append([way, *(f"{judged(again(p, by), f)['mrr']:.4f}" for p, f in splits)])
    for way, how in WAYS.items():
        cells = (_mean(partial(_measure, n, *how), ["mrr"], part=n, way=way)[0] for n in names)
        lines.append([way, *cells])
    return markdown_table(["", *names], lines)


def chance() -> str:
    """Test AUC on random events. With --repeats they are among enough nodes that few repeat."""

    def measure(preparing: Row, training: Row, seed: int) -> Row:
        src, dst = np.random.default_rng([1, seed]).integers(
            4000, size=(2, 60_000)
        )  # not the split's
        events = {"src": src, "dst": dst, "time": np.arange(len(src))}
        with trained(events, preparing | {"time": "time"}, seed, **training) as run:
            return {"auc": biggae.evaluate(run)["test"]["auc"]}

    ways = {
        "two sides": (FLAGS["amazon-beauty"], {}),
        "two sides, `--repeats`": (FLAGS["dgb-wikipedia"], {}),
        "`--directed --repeats`": (FLAGS["collegemsg"], {}),
        "`--directed --repeats --decoder pair`": (FLAGS["collegemsg"], {"decoder": "pair"}),
    }
    lines = [
        [way, *_mean(partial(measure, *how), ["auc"], part="chance", way=way)]
        for way, how in ways.items()
    ]
    return markdown_table(["", "AUC"], lines)


def _flags(name: str, timed: bool = True) -> list[str]:
    switches = [f"--{flag}" for flag in FLAGS[name] if timed or flag != "repeats"]
    return switches + ["--time=time"] * timed


def _in_the_day(name: str, past: pd.DataFrame) -> np.ndarray:
    """The last events. In amazon-beauty, where users share no clock, some users' last ones."""
    newest = np.arange(len(past)) >= len(past) / 1.05
    if name != "amazon-beauty":
        return newest
    last = np.flatnonzero(~past.src.duplicated(keep="last"))
    return np.isin(np.arange(len(past)), np.random.default_rng(1).permutation(last)[: newest.sum()])


def _as_command(*arguments: Any) -> float:
    return watched(alone(*arguments))["seconds"]


def _in_this_process(*arguments: Any) -> float:
    started = time.perf_counter()
    commands.main(list(map(str, arguments)), standalone_mode=False)
    return time.perf_counter() - started


def _update(name: str, timed: Callable[..., float]) -> Row:
    past, following = split_of(name)
    in_day, found = _in_the_day(name, past), {}
    with TemporaryDirectory(dir=WORK) as folder:
        graph, run = Path(folder, "before.graph"), Path(folder, "before.run")
        for stem, rows, preparing, training in [
            ("before", past[~in_day], _flags(name), []),
            ("whole", past, _flags(name), []),
            ("day", past[in_day], [f"--append-to={graph}"], [f"--init-from={run}"]),
        ]:
            file, *own = (Path(folder, f"{stem}.{end}") for end in ("parquet", "graph", "run"))
            rows.to_parquet(file)
            seconds = timed("prepare", file, "-o", own[0], *preparing)
            seconds += timed("train", own[0], "-o", own[1], *training)
            if stem != "before":
                found[stem] = {"seconds": seconds} | of_model(own[1], following)
        return found | {"carried": of_model(run, following, graph=own[0])}


def update() -> str:
    """5% more events: the time of `prepare` and `train`, and MRR of each source's next event."""
    small, lines = ["dgb-wikipedia", "amazon-beauty"], []
    ways = {"": _as_command, ", in one process": _in_this_process}
    for name, way in [("a generated shop", ""), *product(small, ways)]:
        row = RESULTS.once(partial(_update, name, ways[way]), part="update", name=name + way)
        whole, day = (row[stem]["seconds"] for stem in ("whole", "day"))
        qualities = (f"{row[stem]['mrr']:.4f}" for stem in ("whole", "day", "carried"))
        lines.append(
            [name + way, f"{whole:.1f} s", f"{day:.1f} s", f"{day / whole:.2f}", *qualities]
        )
    titles = ["full run", "update", "share", "MRR: full run", "update", "`--graph` alone"]
    return markdown_table(["", *titles], lines)


def _cost(name: str, timed: bool) -> Row:
    past, following = split_of(name)
    with TemporaryDirectory(dir=WORK) as folder:
        file, graph, run = (Path(folder, part) for part in ("edges.parquet", "graph", "run"))
        past.to_parquet(file)
        stages = [
            watched(alone("prepare", file, "-o", graph, *_flags(name, timed))),
            watched(alone("train", graph, "-o", run)),
            watched(alone("embed", run, "-o", Path(folder, "z.parquet"))),
        ]
        found = {
            "seconds": sum(s["seconds"] for s in stages),
            "steps": stages[1]["result"]["steps"],
        }
        return found | {"gib": max(s["peak_gib"] for s in stages)} | of_model(run, following)


def cost() -> str:
    """From the file to the embeddings, with times and without."""

    def cell(row: Row) -> str:
        return f"{row['steps']:,} steps, {row['seconds']:.0f} s, {row['gib']:.2f} GiB"

    lines = []
    for name in FLAGS:
        without, timed = (
            RESULTS.once(partial(_cost, name, timed), part="cost", name=name, timed=timed)
            for timed in (False, True)
        )
        ratios = (f"{timed[key] / without[key]:.2f}×" for key in ("seconds", "gib"))
        lines.append([name, cell(without), cell(timed), *ratios])
    return markdown_table(["", "without", "with `--time`", "time", "memory"], lines)


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, beauty, repeats, chance, update, cost)
