"""Decoders, one to a file."""
