"""Held-out pairs and scores in, figures out: for validation and `evaluate` alike."""
