"""Aggregation, encoders, losses and the dense reference."""
