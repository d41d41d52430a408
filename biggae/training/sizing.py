"""How much memory a run needs, and where its large arrays should lie."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import torch

from biggae.errors import UserError
from biggae.graph import Graph
from biggae.kernels import CPU, SPILL_BYTES
from biggae.models.presets.base import Preset
from biggae.process import available_bytes
from biggae.training.smoothing import count_phases
from biggae.training.validation import NODES_AT_ONCE, WIDE_FANOUT, Validator

BASE_BYTES = 500 << 20  # Python, torch and DGL


class Homes(NamedTuple):
    """Where the large arrays lie. A graph is on a GPU only if its table is."""

    graph: torch.device  # the adjacency and the features
    table: torch.device


ON_HOST = Homes(CPU, CPU)


@dataclass(frozen=True)
class Needs:
    """Bytes per rank."""

    table: int  # its share, with the optimiser's state
    spare: int  # for smoothing, then for the best step. On the host a large one is a file
    step: int  # or a phase of the table's start, if that is more
    validation: int  # its fixed blocks, and a pass over them
    mapped: int  # adjacency and features, which the host pages from disk
    padding: int  # what a step takes besides, where it samples on a GPU

    @classmethod
    def of(cls, preset: Preset, graph: Graph, ranks: int = 1) -> "Needs":
        nodes, edges = graph.num_nodes, 2 * graph.summary["train_edges"]
        numbers = -(-nodes // ranks) * preset.table_width
        table = (2 if preset.half_table else 4) * numbers
        nonzeros = graph.summary["feature_nonzeros"]
        features = 12 * nonzeros if preset.sparse_features else 4 * nodes * preset.feature_width
        features = features if preset.feature_width else 0

        rows = min(nodes, 2 * ((1 + preset.near_negatives) * preset.batch_size + preset.negatives))
        step = 4 * rows * (preset.negatives + 8 * preset.dim)
        step += preset.batch_size * (8 * preset.dim + 200)
        for fanout in preset.sampled_fanouts:
            # A node met through an edge has more neighbours than the mean.
            entries = min(edges, rows * (4 * edges // nodes + 1 if fanout < 0 else fanout)) + rows
            rows = min(nodes, entries)
            step += 100 * entries + 16 * rows * (preset.hidden or preset.dim)
        step += 2 * rows * (features // nodes)
        step += 20 * preset.feature_width * (preset.hidden or preset.dim)

        step = max(step, bool(preset.smoothing) * table // count_phases(graph.schema))

        rows = Validator.most_nodes(graph, ranks)
        rows, validation = min(rows, NODES_AT_ONCE), 12 * rows * preset.dim
        for fanout in (WIDE_FANOUT, *preset.sampled_fanouts[1:]):
            entries = rows * (1 + min(edges // nodes, fanout if fanout > 0 else edges))
            rows = min(nodes, entries)
            validation += 30 * entries
        validation += rows * (8 * (preset.hidden or preset.dim) + features // nodes)

        return cls(
            table=table + 4 * numbers * (preset.table_copies - 1) + 28 * nodes,
            spare=table * bool(preset.patience or preset.smoothing),
            step=step,
            validation=validation,
            mapped=8 * nodes + _bytes_per_edge(graph) * edges + features,
            padding=_padded_step(preset, graph),
        )

    def on_host(self, ranks: int) -> int:
        spare = self.spare * (self.spare <= SPILL_BYTES)
        return ranks * (BASE_BYTES + self.table + spare + self.step + self.validation)


def _bytes_per_edge(graph: Graph) -> int:
    """With node types it also has an etype, a place in its type's list and a summed weight."""
    return 32 if graph.schema.has_ntypes else 8 + 4 * graph.summary["weighted"]


def _padded_step(preset: Preset, graph: Graph) -> int:
    """Its blocks have room for the longest rows, and with etypes each entry has a row of sums."""
    nodes, edges, found = graph.num_nodes, 2 * graph.summary["train_edges"], 0
    rows = min(nodes, 2 * ((1 + preset.near_negatives) * preset.batch_size + preset.pool_size))
    width = preset.hidden or preset.dim
    for fanout in preset.sampled_fanouts:
        entries = rows + (edges if fanout < 0 else min(edges, rows * fanout))
        rows = min(nodes, entries)
        found += entries * (200 + 20 * width * graph.schema.has_etypes) + 16 * rows * width
    return found


def place(needs: Needs, device: torch.device, sampler: str) -> Homes:
    """On a GPU as much as fits, the table first. Refuses a run that cannot fit at all."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    homes, required = ON_HOST, needs.on_host(ranks)
    if device.type != "cpu":
        room = 0.8 * torch.cuda.mem_get_info(device)[0] - needs.step - needs.validation
        if (room := room - needs.table - needs.spare) > 0:
            homes = Homes(CPU, device)
        if room > needs.mapped + needs.padding and sampler != "dgl":
            # A checkpoint passes through the host.
            homes, required = Homes(device, device), ranks * (BASE_BYTES + needs.table)
    if required > (available := available_bytes()):
        flags = "--batch-size or --fanout"
        if needs.table > needs.step:
            flags = "--dim (the paper's --hidden), give --half-table, or with features --no-table"
        raise UserError(
            f"training needs about {gibibytes(required)} of memory for {ranks} rank(s), and "
            f"{gibibytes(available)} is free; lower {flags}, or use more machines"
        )
    return homes


def gibibytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB"
