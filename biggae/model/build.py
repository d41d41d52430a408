"""The auto-encoder that a plan describes."""

import torch

from biggae.data.graph import Graph
from biggae.model.base import AutoEncoder
from biggae.model.linear import LinearAutoEncoder
from biggae.model.paper import PaperAutoEncoder
from biggae.plan import Plan


def build_model(plan: Plan, graph: Graph) -> AutoEncoder:
    kind = PaperAutoEncoder if plan.preset == "paper" else LinearAutoEncoder
    sizes, slots = list(map(len, graph.sides)), 2 * graph.summary["train_edges"]
    return kind(plan, sizes, slots, torch.Generator().manual_seed(plan.seed))
