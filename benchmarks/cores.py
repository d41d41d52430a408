"""What a second core gives a whole default `train`, as a rank or as a thread. Run it alone."""

import json
from functools import partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np

import biggae
from benchmarks.commands import torchrun
from benchmarks.harness import WORK, Results, Row, markdown_table, run_parts, split_of
from benchmarks.turns import Runner, by_turns, with_threads

RESULTS = Results("cores")
ALONE, LAUNCH = "one rank", "launch, imports, exit"
WAYS = {ALONE: (1, 1), "two ranks": (2, 1), "two threads": (1, 2)}
STAGES = LAUNCH, "the table's start", "validation", "steps", "checkpoints", "waiting", "the rest"


def _command(graph: Path, way: str, run: Path, *flags: str) -> list[str]:
    script = "-m", "benchmarks.timeline", run.parent, graph, "-o", run, "--json"
    return torchrun(f"--standalone --nproc-per-node {WAYS[way][0]}", *script, *flags)


def _stages(runner: Runner, folder: Path) -> list[Row]:
    """Each rank's seconds."""
    found = []
    for path in folder.glob("laps-*.json"):
        moments, stages = map(np.array, zip(*json.loads(path.read_text()), strict=True))
        seconds = np.diff(runner.own_time(moments))
        own = {stage: seconds[stages[:-1] == stage].sum() for stage in STAGES}
        found.append(own | {LAUNCH: runner.own_time() - seconds.sum()})
    return found


def _jobs(graph: Path, ways: list[str], *flags: str, judged: bool = True) -> Row:
    """A row for each way."""
    with TemporaryDirectory(dir=WORK) as folder:
        runs, runners, found = [Path(mkdtemp(dir=folder), "run") for _ in ways], [], {}
        for way, run in zip(ways, runs, strict=True):
            (ranks, threads), command = WAYS[way], _command(graph, way, run, *flags)
            runners.append(Runner(command, cores=ranks * threads, env=with_threads(threads)))
        for way, run, runner, said in zip(ways, runs, runners, by_turns(runners), strict=True):
            by_rank, test = _stages(runner, run.parent), judged and biggae.evaluate(run)["test"]
            row = {stage: mean(own[stage] for own in by_rank) for stage in STAGES}
            row["seconds"] = sum(row.values())
            row["batches"] = json.loads(said)["steps"] * len(by_rank)
            found[way] = row | {name: test and test[name] for name in ("auc", "ndcg@10_all")}
    return found


def _race(name: str, ways: list[str], seeds: int) -> str:
    warm = partial(_jobs, split_of("gowalla", 0), ways, "--steps=2", judged=False)
    RESULTS.once(warm, part="warm", graph=name)  # so that none compiles a kernel while it is timed
    measure = partial(_jobs, split_of(name, 0), ways)
    rows = [
        RESULTS.once(partial(measure, f"--seed={seed}"), graph=name, seed=seed)
        for seed in range(seeds)
    ]

    def each(field: str) -> list[float]:
        return [mean(row[way][field] for row in rows) for way in ways]

    seconds, batches = each("seconds"), each("batches")
    by_seed = [
        ", ".join(f"{row[ALONE]['seconds'] / row[way]['seconds']:.2f}" for row in rows)
        for way in ways
    ]
    # Validation may stop any run early, so this scales each one's steps to the first's batches.
    in_steps = list(map(sum, zip(each("steps"), each("waiting"), strict=True)))
    both = zip(seconds, in_steps, batches, strict=True)
    equal = [whole + part * (batches[0] / count - 1) for whole, part, count in both]
    # More ranks take fewer steps. Of any other stage, what two do not halve counts as serial.
    others = (each(stage)[:2] for stage in STAGES if stage not in ("steps", "waiting"))
    serial = sum(min(two, max(0, 2 * two - one)) for one, two in others)
    lines = [
        ["test AUC", *(f"{value:.4f}" for value in each("auc"))],
        ["test NDCG@10", *(f"{value:.4f}" for value in each("ndcg@10_all"))],
        ["batches", *(f"{value:,.0f}" for value in batches)],
        *([stage, *(f"{value:.1f} s" for value in each(stage))] for stage in STAGES),
        ["whole command", *(f"{value:.1f} s" for value in seconds)],
        ["**gain**", "", *(f"**{seconds[0] / value:.2f}×**" for value in seconds[1:])],
        ["by seed", "", *by_seed[1:]],
        ["at equal batches", "", *(f"{equal[0] / value:.2f}×" for value in equal[1:])],
    ]
    times = {ranks: serial + (equal[1] - serial) * 2 / ranks for ranks in (8, 64)}
    gains = " and ".join(f"{equal[0] / time:.1f}× on {ranks}" for ranks, time in times.items())
    amdahl = f"\nSerial share {serial / equal[0]:.0%}. Extrapolated: {gains} ranks.\n"
    return markdown_table([name, *ways], lines) + amdahl


def gowalla() -> str:
    """Means over the seeds, and each stage's over the ranks."""
    return _race("gowalla", list(WAYS), seeds=3)


def github() -> str:
    """The same on github-repos."""
    return _race("github-repos", list(WAYS)[:2], seeds=2)


def ceiling() -> str:
    """What the machine allows: two jobs that never talk, against one."""

    def measure() -> Row:
        with TemporaryDirectory(dir=WORK) as folder:
            folders, runners = {jobs: Path(mkdtemp(dir=folder)) for jobs in (1, 2)}, {}
            for jobs, own in folders.items():
                runs = (own / f"run-{number}" for number in range(jobs))
                commands = [_command(graph, ALONE, run, "--steps=800") for run in runs]
                runners[jobs] = Runner(*commands, cores=jobs, env=with_threads(1))
            by_turns(list(runners.values()))
            one, two = (_stages(runners[jobs], folders[jobs]) for jobs in (1, 2))
        return {"gain": 2 * one[0]["steps"] / max(job["steps"] for job in two)}

    graph = split_of("gowalla", 0)
    gain = RESULTS.once(measure, part="ceiling")["gain"]
    return f"The steps of two separate jobs are done {gain:.2f}× as soon as one after the other.\n"


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, gowalla, github, ceiling)
