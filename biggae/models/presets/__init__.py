"""Presets. Each is a frozen record of its own settings, and builds its own modules."""
