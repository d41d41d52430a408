"""Ids, splits, the GRAPH folder, its adjacency and its features."""
