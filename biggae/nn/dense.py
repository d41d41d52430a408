from biggae.models.dense import DenseReference

__all__ = ["DenseReference"]
