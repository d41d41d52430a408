"""Presets. Each resolves its settings and builds its modules."""
