"""Encoders, decoders and losses, and the dense reference."""
