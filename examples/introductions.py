"""From each person's top five strengths to introductions: `python examples/introductions.py [OUT]`.

People who share at least three strengths are linked. `match` then pairs each person with someone
who is not linked to them, yet sits among the same people. The profiles are invented.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.preprocessing import MultiLabelBinarizer

import biggae

STRENGTHS = [
    "analysis", "coaching", "curiosity", "design", "diplomacy", "focus", "humour", "listening",
    "negotiation", "optimism", "patience", "planning", "precision", "selling", "storytelling",
    "strategy", "teaching", "tinkering", "troubleshooting", "writing",
]  # fmt: skip


def invent_profiles(count: int) -> dict[str, list[str]]:
    rng = np.random.default_rng(0)
    temperaments = rng.dirichlet(np.full(len(STRENGTHS), 0.7), size=6)
    return {
        f"profile-{number:03}": rng.choice(STRENGTHS, 5, False, rng.choice(temperaments)).tolist()
        for number in range(count)
    }


def introduce(profiles: dict[str, list[str]], folder: Path) -> pa.Table:
    people = pa.array(profiles.keys())
    has = MultiLabelBinarizer().fit_transform(profiles.values())
    shared = has @ has.T
    first, second = np.nonzero(np.triu(shared >= 3, 1))
    edges = {"src": people.take(first), "dst": people.take(second), "shared": shared[first, second]}
    nodes = {"id": people, "strengths": list(has)}
    biggae.fit(edges, folder / "people.parquet", nodes=nodes, weight="shared", dim=32)
    biggae.match(folder / "people.parquet.run", folder / "introductions.parquet")
    return pq.read_table(folder / "introductions.parquet")


if __name__ == "__main__":
    profiles = invent_profiles(120)
    folder = Path(sys.argv[1] if sys.argv[1:] else "introductions")
    for pair in introduce(profiles, folder).to_pylist()[:10]:
        common = sorted(set(profiles[pair["src"]]) & set(profiles[pair["dst"]]))
        print(f"{pair['src']}, meet {pair['dst']}: you share {' and '.join(common) or 'friends'}")
