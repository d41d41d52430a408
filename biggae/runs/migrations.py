"""Older RUN formats, brought up to date as they are read, and the keys that they released."""

from typing import Any

from biggae.models.presets.base import Preset
from biggae.models.presets.relational import Relational

FORMAT_VERSION = 9
_RENAMED = {"own_weight": "self_weight", "trained_own_weight": "trained_self_weight"}
_RENAMED["role_negatives"] = "etype_negatives"
# Up to RUN 3 every preset had every field. These are their values where they mean nothing.
_UNUSED = {"run_length": 1, "precompute": False, "popularity": False, "temperature": 1.0}
_UNUSED |= dict.fromkeys(["smoothing", "table_temperature", "hub_negatives", "relation_lr"], 0)


def upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """New fields of presets and checkpoints need no help: their defaults are the old ways."""
    if manifest["version"] == 1:
        manifest["asked"] |= {"encoder": None, "decoder": "dot"}
    preset = {_RENAMED.get(name, name): value for name, value in manifest["plan"].items()}
    return manifest | {"version": FORMAT_VERSION, "plan": preset}


def released_settings(preset: Preset) -> dict[str, Any]:
    """`settings` in the result of `train`, with every key that it has ever had."""
    now = preset.as_json()
    earlier = {old: now.get(new, 0) for old, new in _RENAMED.items()}
    return _UNUSED | earlier | {"typed": isinstance(preset, Relational)} | now
