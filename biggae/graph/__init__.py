"""Ids, splits, the GRAPH folder, its adjacency and its features."""

from biggae.graph.adjacency import Adjacency
from biggae.graph.candidates import SHARED, Candidates, are_together
from biggae.graph.degrees import EtypeDegrees
from biggae.graph.derived import Arrays, DerivedArrays
from biggae.graph.events import Events, ticks_of
from biggae.graph.features import Features, Transform, feature_width
from biggae.graph.folder import Graph, Reading, checked_parquet, digest
from biggae.graph.ids import find_ids, mix
from biggae.graph.lineage import Lineage, were_trained_on
from biggae.graph.pairs import locate, pack, pack_unordered, sorted_set, unpack
from biggae.graph.recency import Recency
from biggae.graph.schema import STEMS, Etypes, Nodes, NodeType, Schema, Triplet
from biggae.graph.split import CANDIDATES
