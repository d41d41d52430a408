"""The auto-encoder that a plan describes."""

import torch

from biggae.graph.folder import Graph
from biggae.nn.base import AutoEncoder
from biggae.nn.linear import LinearAutoEncoder
from biggae.nn.paper import PaperAutoEncoder
from biggae.recipes.plan import Plan


def build_model(plan: Plan, graph: Graph) -> AutoEncoder:
    kind = PaperAutoEncoder if plan.preset == "paper" else LinearAutoEncoder
    sizes, slots = list(map(len, graph.sides)), 2 * graph.summary["train_edges"]
    return kind(plan, sizes, slots, torch.Generator().manual_seed(plan.seed))
