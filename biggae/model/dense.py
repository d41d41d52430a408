from biggae.nn.dense import DenseReference

__all__ = ["DenseReference"]
