"""Kipf and Welling's models as torch modules. `gae.py` is the place to start."""

from biggae.models.decoders.inner_product import InnerProduct
from biggae.models.encoders.gcn import GCN
from biggae.models.gae import GAE, VGAE

__all__ = ["GAE", "GCN", "VGAE", "InnerProduct"]
