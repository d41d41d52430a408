from biggae.graph.folder import Graph

__all__ = ["Graph"]
