"""PyKEEN on fb15k-237, with validation MRR against training time."""

import time
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.harness import data_folder

JUDGED = 1000  # validation triples


def curve(seconds: float) -> list[tuple[float, float]]:
    """ComplEx as Lacroix et al. train it: all nodes as negatives, inverse relations, N3, Adagrad.

    The clock starts at the files and stops while it is judged.
    """
    from pykeen.evaluation import RankBasedEvaluator
    from pykeen.models import ComplEx
    from pykeen.training import LCWATrainingLoop
    from pykeen.triples import TriplesFactory

    def triples(split: str) -> np.ndarray:
        table = pq.read_table(data_folder("fb15k-237") / f"{split}.parquet")
        return np.column_stack(
            [table[name].to_numpy() for name in ("src", "relation", "dst")]
        ).astype(str)

    started = time.perf_counter()
    train = TriplesFactory.from_labeled_triples(triples("train"), create_inverse_triples=True)
    maps: Any = {"entity_to_id": train.entity_to_id, "relation_to_id": train.relation_to_id}
    held = [
        TriplesFactory.from_labeled_triples(triples(s), **maps).mapped_triples
        for s in ("val", "test")
    ]
    small: Any = {"entity_initializer": _small, "relation_initializer": _small}
    model = ComplEx(
        triples_factory=train,
        embedding_dim=128,
        loss="crossentropy",
        regularizer=None,
        random_seed=0,
        **small,
    )
    loop = LCWATrainingLoop(
        model=model,
        triples_factory=train,
        optimizer=torch.optim.Adagrad(model.parameters(), lr=0.1),
    )
    judged, spent = held[0][torch.randperm(len(held[0]))[:JUDGED]], 0.0
    points: list[tuple[float, float]] = []
    while spent < seconds:
        epoch = len(points) + 1
        loop.train(
            train,
            epoch,
            batch_size=1024,
            continue_training=True,
            use_tqdm=False,
            label_smoothing=0.1,
        )
        spent += time.perf_counter() - started
        found = RankBasedEvaluator().evaluate(
            model,
            judged,
            128,
            additional_filter_triples=[train.mapped_triples, *held],
            use_tqdm=False,
        )
        points.append((spent, found.get_metric("both.realistic.inverse_harmonic_mean_rank")))
        started = time.perf_counter()
    return points


def _small(weights: torch.Tensor) -> torch.Tensor:
    return torch.nn.init.normal_(weights, std=0.01)
