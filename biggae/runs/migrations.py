"""Older RUN formats, brought up to date as they are read."""

from typing import Any

FORMAT_VERSION = 3


def upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """The plan's and the checkpoints' new fields need no help: their defaults are the old ways."""
    if manifest["version"] == 1:
        manifest["asked"] |= {"encoder": None, "decoder": "dot"}
    return manifest | {"version": FORMAT_VERSION}
