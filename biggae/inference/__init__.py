"""Embeddings, scores, recommendations and matches from a trained run."""
