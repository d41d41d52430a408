"""Users' tables, in any common form, as batches of Arrow columns."""
