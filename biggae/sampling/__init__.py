"""Edge batches and neighbour blocks. The only package that imports DGL."""

from biggae.sampling.batches import Batch, BatchSampler, EdgeBatch, Sampling, Subgraph
from biggae.sampling.blocks import Block, BlockSampler
from biggae.sampling.dgl_blocks import from_dgl, to_dgl
from biggae.sampling.draws import Draws
from biggae.sampling.near import NearNegatives
from biggae.sampling.negatives import NegativeSampler, Pools, UniformNegatives
from biggae.sampling.neighbours import import_dgl
from biggae.sampling.shared_pool import EtypeNegatives, TypedNegatives
