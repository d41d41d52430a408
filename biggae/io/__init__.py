"""Users' files and objects in, tables out."""
