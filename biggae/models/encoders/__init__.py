"""Encoders, one to a file."""
