"""A small reader for each format but delimited text. `io/formats.py` chooses among them."""
