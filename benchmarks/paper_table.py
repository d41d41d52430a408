"""The paper's Table 1: published, full-batch and mini-batch figures side by side."""

import statistics
from typing import Any

import click
from tqdm import tqdm

from benchmarks.harness import Results, in_process, markdown_table, percent, split_of

DATASETS = ("cora", "citeseer", "pubmed")
PUBLISHED = {  # AUC and AP on each dataset
    "spectral clustering": ((84.6, 88.5), (80.5, 85.0), (84.2, 87.8)),
    "DeepWalk": ((83.1, 85.0), (80.5, 83.6), (84.4, 84.1)),
    "GAE*": ((84.3, 88.1), (78.7, 84.1), (82.2, 87.4)),
    "VGAE*": ((84.0, 87.7), (78.9, 84.1), (82.7, 87.5)),
    "GAE": ((91.0, 92.0), (89.5, 89.9), (96.4, 96.5)),
    "VGAE": ((91.4, 92.6), (90.8, 92.0), (94.4, 94.7)),
}
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="Cora alone, on two splits.")
@click.option("--parity", is_flag=True, help="GAE and VGAE on Cora; fail if sampling loses.")
@click.option("--way", "ways", multiple=True, type=click.Choice(["full", "mini", "baseline"]))
@click.option("--dataset", "datasets", multiple=True, type=click.Choice(DATASETS))
def main(quick: bool, parity: bool, ways: tuple[str, ...], datasets: tuple[str, ...]) -> None:
    results = Results("paper_table")
    splits = 2 if quick else 10
    cells = [
        (dataset, model, way)
        for dataset in (["cora"] if quick or parity else datasets or DATASETS)
        for model in (["GAE", "VGAE"] if parity else PUBLISHED)
        for way in (["full", "mini"] if "GAE" in model else ["baseline"])
        if way in ways or not ways
    ]
    for dataset, model, way in tqdm(sorted(cells, key=lambda cell: not _is_slow(*cell)), "cells"):
        count = 1 if _is_slow(dataset, model, way) else splits
        if len(results.rows(dataset=dataset, model=model, way=way)) < count:
            for seed in range(count):
                split_of(dataset, seed)
            cell: dict[str, Any] = {"dataset": dataset, "model": model, "way": way, "splits": count}
            in_process(
                "benchmarks.paper_methods:measure", env=ONE_THREAD, results="paper_table", **cell
            )
    results.publish(
        "\n".join(_table(results, dataset) for dataset in DATASETS if results.rows(dataset=dataset))
    )
    if parity:
        _check_parity(results)


def _is_slow(dataset: str, model: str, way: str) -> bool:
    return dataset == "pubmed" and (way == "full" or model == "DeepWalk")


def _gap(results: Results, dataset: str, model: str, metric: str) -> float | None:
    """Mini-batch less full batch in points, over the splits that both ran."""
    full, mini = (
        {row["split"]: row[metric] for row in results.rows(dataset=dataset, model=model, way=way)}
        for way in ("full", "mini")
    )
    gaps = [mini[split] - full[split] for split in full.keys() & mini.keys()]
    return 100 * statistics.mean(gaps) if gaps else None


def _table(results: Results, dataset: str) -> str:
    def quality(model: str, way: str) -> str:
        key = {"dataset": dataset, "model": model, "way": way}
        count = len(results.rows(**key))
        both = " / ".join(percent(results.values(metric, **key)) for metric in ("auc", "ap"))
        return "" if not count else both if count == 10 else f"{both} ({count})"

    def cost(model: str, way: str) -> str:
        rows = results.rows(dataset=dataset, model=model, way=way)
        if not rows:
            return ""
        seconds = statistics.median(row["seconds"] for row in rows)
        return f"{seconds:.1f} s, {min(row['peak_mib'] for row in rows):.0f} MiB"

    lines = []
    for model, published in PUBLISHED.items():
        gaps = [_gap(results, dataset, model, metric) for metric in ("auc", "ap")]
        lines.append([
            model.replace("*", "\\*"),
            "{} / {}".format(*published[DATASETS.index(dataset)]),
            quality(model, "full") or quality(model, "baseline"),
            quality(model, "mini"),
            " / ".join(f"{gap:+.1f}" for gap in gaps if gap is not None),
            cost(model, "full"),
            cost(model, "mini"),
        ])  # fmt: skip
    header = ["published", "full batch", "mini-batch", "mini − full", "full cost", "mini cost"]
    return markdown_table([dataset.title(), *header], lines)


def _check_parity(results: Results) -> None:
    for model in ("GAE", "VGAE"):
        for metric, published in zip(("auc", "ap"), PUBLISHED[model][0], strict=True):
            sampled = 100 * statistics.mean(
                results.values(metric, dataset="cora", model=model, way="mini")
            )
            gap = _gap(results, "cora", model, metric)
            if gap is None or gap < -0.5 or sampled < published - 1:
                raise click.ClickException(f"{model} {metric} is {sampled:.1f}, {gap} from dense")
    print("Parity holds: at most 0.5 points below full batch, and 1 below the paper.")


if __name__ == "__main__":
    main()
