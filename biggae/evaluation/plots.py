"""The report's figures, as images that a page can carry inside itself."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.metrics import precision_recall_curve, roc_curve
from sklearn.preprocessing import minmax_scale

from biggae.evaluation.text import NAMES

COLOURS = {
    "model": "#1f5fbf",
    "inner_product": "#54aeff",
    "item_neighbours": "#d9822b",
    "untrained": "#8a8f98",
    "carried": "#8250df",
    "adamic_adar": "#d9822b",
    "most_recent": "#cf222e",
    "most_frequent": "#9a6700",
    "in_degree": "#d9822b",
    "preferential_attachment": "#2f9e6e",
}
MAP_CLASSES = 10


def _figure(*panels: tuple[str, str], height: float = 3.2) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9, height), layout="constrained")
    axes = list(figure.subplots(1, len(panels), squeeze=False)[0])
    for panel, (x_label, y_label) in zip(axes, panels, strict=True):
        panel.set(xlabel=x_label, ylabel=y_label)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=150, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def learning_curves(rows: list[dict[str, Any]], kept_step: int) -> str:
    titles = {"loss": "training loss", "val_auc": "validation AUC", "val_mrr": "validation MRR"}
    titles |= {"val_ndcg": "validation NDCG@20", "val_auc_direction": "validation direction AUC"}
    keys = [key for key in titles if key == "loss" or any(key in row for row in rows)]
    figure, axes = _figure(*(("step", titles[key]) for key in keys), height=2.7)
    for panel, key in zip(axes, keys, strict=True):
        logged = [row for row in rows if key in row]
        steps, values = ([row[column] for row in logged] for column in ("step", key))
        panel.plot(steps, values, ".-", color=COLOURS["model"])
        panel.axvline(kept_step, color=COLOURS["untrained"], linestyle=":")
    return _data_url(figure)


def curves(scores: dict[str, np.ndarray], is_edge: np.ndarray) -> str:
    figure, (roc, pr) = _figure(
        ("false positive rate", "true positive rate"), ("recall", "precision")
    )
    for name, values in scores.items():
        style = _style(name)
        roc.plot(*roc_curve(is_edge, values)[:2], label=NAMES[name], **style)
        precision, recall, _ = precision_recall_curve(is_edge, values)
        pr.plot(recall, precision, drawstyle="steps-post", **style)
    roc.legend(frameon=False, loc="lower right")
    return _data_url(figure)


def _style(name: str) -> dict[str, Any]:
    return {"color": COLOURS[name], "zorder": 3 if name == "model" else 2}


def by_degree(results: dict[str, dict[str, Any]]) -> str:
    label = "lower training degree of the two ends"
    figure, axes = _figure((label, "AUC"), (label, "MRR"))
    for panel, key in zip(axes, ("auc", "mrr"), strict=True):
        for name, found in results.items():
            bands = found["by_degree"]
            values = [band.get(key, np.nan) for band in bands]
            degrees = [band["degree"] for band in bands]
            panel.plot(degrees, values, ".-", label=NAMES[name], **_style(name))
    axes[1].legend(frameon=False)
    return _data_url(figure)


def node_map(z: np.ndarray, classes: np.ndarray, names: list[str]) -> dict[str, Any]:
    """t-SNE of some nodes, in a unit square. The commonest classes get a colour each."""
    jitter = np.random.default_rng(0).normal(0, 1e-4, (len(z), z.shape[1] + 1))
    spread = np.pad(z, ((0, 0), (0, 1))) + jitter  # equal rows break it
    tsne = TSNE(perplexity=min(30, (len(z) - 1) / 3), max_iter=500, random_state=0)
    counts = np.bincount(classes)
    shown = np.argsort(-counts, kind="stable")[: min(MAP_CLASSES, np.count_nonzero(counts))]
    colours = {number: to_hex(colormaps["tab10"](place)) for place, number in enumerate(shown)}
    return {
        "places": minmax_scale(tsne.fit_transform(spread)).tolist(),
        "colours": [colours.get(number, "#d0d3d8") for number in classes],
        "legend": {colour: names[number][:40] for number, colour in colours.items()},
    }
