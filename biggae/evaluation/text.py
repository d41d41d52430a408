"""An evaluation in words and columns."""

from typing import Any

from biggae.console import printable

NAMES = {
    "model": "model",
    "inner_product": "inner product",
    "untrained": "untrained encoder",
    "features": "raw features",
    "carried": "carried weights",
    "adamic_adar": "Adamic-Adar",
    "item_neighbours": "item neighbours",
    "most_recent": "most recent first",
    "most_frequent": "most frequent first",
    "in_degree": "in-degree",
    "preferential_attachment": "pref. attachment",
}
_METRICS = {"hits": "Hits", "recall": "Recall"}  # the others are written in capitals
_VARIETY = {"coverage": ("coverage", ".3f"), "popularity": ("degree", ",.1f")}
_COLD = (
    "non-edges that are cold at the same ends, for edges with a cold end",
    "all warm nodes but known neighbours, for cold nodes",
)

SHOWN_RELATIONS = 12
Result = dict[str, Any]


def metric_name(key: str) -> str:
    name, at, k = key.partition("_")[0].partition("@")
    return _METRICS.get(name, name.upper()) + at + k


def negatives_of(key: str, described: dict[str, str]) -> str:
    ranked = "uniform" if "uniform" in described else "filtered"
    return described[key.partition("_")[2] or ("auc" if key in ("auc", "ap") else ranked)]


def relation_rows(result: Result) -> list[list[str]]:
    """Titles, and a row for each relation, the commonest first."""
    rows = sorted(result["test"]["by_relation"], key=lambda row: -row["edges"])
    keys = ["mrr", "hits@1", "hits@3", "hits@10"]
    if rows and "src_type" in rows[0]:
        keys = [
            "auc",
            "mrr",
            "hits@10",
            *[key for key in result["test"] if key.startswith("recall@")][:1],
        ]
    cells = [
        [f"{row['edges']:,}", *(figure(row, key) for key in keys), _edge_type(row)] for row in rows
    ]
    return [["edges", *map(metric_name, keys), "relation"], *cells] if cells else []


def _edge_type(row: Result) -> str:
    ends = f" ({row['src_type']}, {row['dst_type']})" if "src_type" in row else ""
    return printable(f"{row['relation']}{ends}")


def figure(found: Result, key: str) -> str:
    if key not in found["ci95"]:
        return "–"
    low, high = found["ci95"][key]
    return f"{found[key]:.3f} ±{max(high - found[key], found[key] - low):.3f}"


def comparison(result: Result) -> tuple[list[str], dict[str, list[list[str]]]]:
    """Column titles, and under each description of negatives a row per metric."""
    columns = {"model": result["test"]} | result["baselines"]
    groups: dict[str, list[list[str]]] = {}
    for key in result["test"]["ci95"]:
        rows = groups.setdefault(negatives_of(key, result["test"]["negatives"]), [])
        rows.append([metric_name(key), *(figure(found, key) for found in columns.values())])
    for key in result["test"]:
        name, at, k = key.partition("@")
        if name in _VARIETY:
            title, form = _VARIETY[name]
            cells = (format(found[key], form) for found in columns.values())
            groups[result["test"]["negatives"]["all"]].append([title + at + k, *cells])
    for key in result["test"].get("cold", {}).get("ci95", ()):
        rows = groups.setdefault(_COLD["@" in key], [])
        rows.append([metric_name(key), *(figure(found["cold"], key) for found in columns.values())])
    return [NAMES[name] for name in columns], groups


def _gains(result: Result) -> list[str]:
    """In the first NDCG, of the next event if there are times, as a share of each baseline's."""
    keys = [key for key in result["test"] or () if key.startswith("ndcg@")]
    key = next((key for key in keys if key.endswith("_next")), keys[0] if keys else "")
    gains = [
        f"{gain[key] / base:+.1%} ±{(gain['ci95'][key][1] - gain[key]) / base:.1%} ({NAMES[name]})"
        for name, gain in result["gains"].items()
        if (base := result["baselines"][name].get(key)) and base > result["test"][key] / 2
    ]
    return (
        [f"Query by query, {metric_name(key)} gains {', '.join(gains)}."] if key and gains else []
    )


def verdicts(result: Result) -> list[str]:
    """Where the model loses, and what else a reader must know."""
    lines = _gains(result)
    for name, keys in result["loses_to"].items():
        lost = (metric_name(k) + (f" ({k.partition('_')[2]})" if "_" in k else "") for k in keys)
        lines.append(f"The model loses to the {NAMES[name]} baseline in {', '.join(lost)}.")
    if result["loses_to"].keys() - {"untrained", "carried"} and result["decoder"] == "dot":
        lines.append("Train again with --decoder pair, which sees paths and degrees as they do.")
    test = result["test"]
    if test and test["ci95"].get("auc", [0, 1])[1] < 0.5:
        lines.append(
            "Warning: the AUC is below chance. The test edges may be unlike the training edges, or "
            "the vectors may not score links by their inner product."
        )
    if test and (twins := test.get("edges_with_reverse_in_training")):
        lines.append(
            f"{twins:,} test edges have their reverse in training, which makes them easier."
        )
    if test and (cold := test.get("cold", {}).get("edges")):
        apart = "uniform" in test["negatives"]  # filtered ranks count them too
        share = cold / (cold * apart + test["edges"])
        lines.append(
            f"{'Warning: ' * (share > 0.5)}{cold:,}{' more' * apart} test edges, {share:.0%} of all"
            ", have a cold end: a node without a training edge. They are "
            + ("judged apart." if apart else "ranked with the others, and also judged apart.")
            + " With --split-by source, every source keeps training edges." * (share > 0.5)
        )
    if result["test_edges_left_out"]:
        count = result["test_edges_left_out"]
        lines.append(f"{count:,} test edges are left out, because an earlier run trained on them.")
    return lines


def label_table(result: Result) -> tuple[str, list[list[str]]]:
    """A caption, and below the titles a row for each method."""
    labels = result["labels"]
    columns, several = {"model": labels} | labels["baselines"], labels["multilabel"]
    methods = {"probe_accuracy": "Micro-F1" if several else "accuracy", "kmeans_nmi": "NMI"}
    rows = [[name, *(figure(c, key) for c in columns.values())] for key, name in methods.items()]
    caption = (
        f"{labels['nodes']:,} nodes in {labels['classes']} classes: logistic regression, where "
        f"guessing the commonest gives {labels['majority_accuracy']:.3f}, and k-means"
    )
    return caption, [["", *(NAMES[name] for name in columns)], *rows]


def label_verdicts(result: Result) -> list[str]:
    labels, key = result["labels"], "probe_accuracy"
    others, high = labels["baselines"].items(), labels["ci95"][key][1]
    better = [NAMES[name] for name, other in others if other["ci95"][key][0] > high]
    lines = [f"For these labels the model loses to the {name}." for name in better]
    if result["preset"] != "nodes":
        lines.append("--preset nodes trains vectors for labels and clusters, and not for links.")
    return lines


def render(result: Result) -> str:
    lines = _link_lines(result) if result["test"] else ["There are no test edges to measure on."]
    lines += verdicts(result)
    if result["labels"]:
        caption, rows = label_table(result)
        lines += [f"Labels of {caption}", *map(_line, rows), *label_verdicts(result)]
    return "\n".join(lines)


def _line(cells: list[str]) -> str:
    return f"  {cells[0]:<12}" + "".join(f"{cell:<18} " for cell in cells[1:]).rstrip()


def _link_lines(result: Result) -> list[str]:
    test, (titles, groups) = result["test"], comparison(result)
    warm = " between warm nodes" * ("uniform" in test["negatives"])
    lines = [f"{test['edges']:,} test edges{warm}; ± is a 95% confidence interval"]
    lines.append(_line(["", *titles]))
    for negatives, rows in groups.items():
        lines += [f"against {negatives}", *map(_line, rows)]
    lines.append("by the lower training degree of the two ends")
    lines.append(_line(["degree", "edges", "AUC", "MRR"]))
    for band in test["by_degree"]:
        lines.append(
            _line([band["degree"], f"{band['edges']:,}", figure(band, "auc"), figure(band, "mrr")])
        )
    if rows := relation_rows(result):
        lines += ["by relation", *map(_line, rows[: 1 + SHOWN_RELATIONS])]
        if more := len(rows[1 + SHOWN_RELATIONS :]):
            lines.append(f"  and {more:,} more, which --json lists")
    return lines
