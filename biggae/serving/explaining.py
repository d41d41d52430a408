"""`--explain`: the columns that say why each answer was given."""

from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from biggae.graph import Nodes, NodeType
from biggae.rerank.reasons import find_reasons
from biggae.scoring import Histories
from biggae.serving.directory import Labels

if TYPE_CHECKING:
    from biggae.serving.model import TrainedModel


def explanations(
    model: "TrainedModel", rows: np.ndarray, answers: Nodes, etype: int, histories: Histories | None
) -> dict[str, pa.Array]:
    """`rows` are the queries' own, in the graph or among the histories."""
    schema, graph = model.schema, model.known
    edges, queries = (histories.edges, histories.ids[rows]) if histories else (graph, rows)
    neighbours, nodes, etypes = find_reasons(schema, graph, edges, rows, queries, answers)

    assert model.sums
    apart = np.flatnonzero(nodes[:, 0] < 0)  # and so the embeddings alone can say
    for start, stop in pairwise([*np.flatnonzero(np.diff(rows[apart], prepend=-1)), len(apart)]):
        places = apart[start:stop]
        vectors = model.scorer.first_stage.query_vectors(answers[places], schema.reverse(etype))
        neighbours[places] = model.sums.reasons(graph, edges, rows[places[0]], vectors)

    own = schema.node_types if schema.has_ntypes else [schema.ends(etype)[1]]
    found = _listed(model, "because", neighbours, own)
    found |= _listed(model, "path", nodes, schema.node_types)
    steps = etypes[etypes >= 0]
    if schema.relations:
        names = pa.array(schema.relations).take(schema.edge_type(steps))
        found["path_relations"] = _lists(etypes, names)
    if schema.directed:
        found["path_reversed"] = _lists(etypes, pa.array(schema.is_reverse(steps)))
    return found


def _listed(
    model: "TrainedModel", name: str, nodes: np.ndarray, ntypes: list[NodeType]
) -> dict[str, pa.Array]:
    labels = model.directory.labels(nodes[nodes >= 0], *ntypes)
    columns = (name, *(f"{name}_{field}" for field in Labels._fields[1:]))
    both = zip(columns, labels, strict=True)
    return {column: _lists(nodes, found) for column, found in both if found is not None}


def _lists(padded: np.ndarray, items: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(np.append(0, (padded >= 0).sum(axis=1).cumsum()), items)
