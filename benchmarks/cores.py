"""What a second core gives a whole default `train`, as a rank or as a thread. Run it alone."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import biggae
from benchmarks.commands import timed, torchrun
from benchmarks.harness import WORK, Results, Row, markdown_table, run_parts, split_of

RESULTS = Results("cores")
ALONE, LAUNCH = "one rank", "launch, imports, exit"
WAYS = {ALONE: (1, 1), "two ranks": (2, 1), "two threads": (1, 2)}
STAGES = LAUNCH, "the table's start", "validation", "steps", "checkpoints", "waiting", "the rest"


def _job(graph: Path, way: str, *flags: str, judged: bool = True) -> Row:
    ranks, threads = WAYS[way]
    with TemporaryDirectory(dir=WORK) as folder:
        script = "-m", "benchmarks.timeline", folder, graph, "-o", f"{folder}/run", "--json"
        command = torchrun(f"--standalone --nproc-per-node {ranks}", *script, *flags)
        seconds, said = timed(command, {"OMP_NUM_THREADS": str(threads)})
        by_rank = [json.loads(path.read_text()) for path in Path(folder).glob("rank-*.json")]
        stages = {stage: mean(own.get(stage, 0) for own in by_rank) for stage in STAGES}
        stages[LAUNCH] = seconds - sum(stages.values())
        found = {"seconds": seconds, "batches": json.loads(said)["steps"] * ranks} | stages
        test = biggae.evaluate(f"{folder}/run")["test"] if judged else {}
        return found | {name: test.get(name) for name in ("auc", "ndcg@10_all")}


def _race(name: str, ways: list[str], seeds: int) -> str:
    graph = split_of(name, 0)
    for way in ways:  # so that none compiles a kernel while it is timed
        warm = partial(_job, split_of("gowalla", 0), way, "--steps=2", judged=False)
        RESULTS.once(warm, part="warm", way=way)
    for seed in range(seeds):
        for way in ways:
            RESULTS.once(
                partial(_job, graph, way, f"--seed={seed}"), graph=name, way=way, seed=seed
            )

    def each(field: str) -> list[float]:
        return [mean(RESULTS.values(field, graph=name, way=way)) for way in ways]

    seconds, batches = each("seconds"), each("batches")
    alone = RESULTS.values("seconds", graph=name, way=ALONE)
    by_seed = [
        ", ".join(f"{a / b:.2f}" for a, b in zip(alone, own, strict=True))
        for own in (RESULTS.values("seconds", graph=name, way=way) for way in ways)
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
    job = partial(_job, split_of("gowalla", 0), ALONE, "--steps=200", judged=False)

    def measure(jobs: int) -> Row:
        with ThreadPoolExecutor() as pool:
            times = [row["steps"] for row in pool.map(lambda _: job(), range(jobs))]
        return {"slower": max(times)}

    for repeat in range(3):
        for jobs in (1, 2):
            RESULTS.once(partial(measure, jobs), part="ceiling", jobs=jobs, repeat=repeat)
    one, two = (mean(RESULTS.values("slower", part="ceiling", jobs=jobs)) for jobs in (1, 2))
    return f"The steps of two separate jobs are done {2 * one / two:.2f}× as soon as in turn.\n"


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, gowalla, github, ceiling)
