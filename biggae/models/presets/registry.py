"""From the flags, or from what a run stored, to its preset."""

from dataclasses import fields, replace
from typing import Any

from biggae.config import TrainSettings, flag
from biggae.errors import UserError
from biggae.graph import Schema
from biggae.models.encoders.custom import EncoderClass, find_encoder, tried_depth
from biggae.models.presets.base import Preset, Shape, fanouts_of
from biggae.models.presets.default import Default
from biggae.models.presets.nodes import Nodes
from biggae.models.presets.paper import Paper
from biggae.models.presets.relational import Relational
from biggae.models.presets.typed import Typed
from biggae.models.seeding import seeded

PRESETS: dict[str, type[Preset]] = {"default": Default, "paper": Paper, "nodes": Nodes}
CUSTOM_FANOUT = 10
UPDATE_RATE = 0.25
LEAST_EDGES_FOR_PAIR = 100


def preset_class(name: str, schema: Schema) -> type[Preset]:
    if name == "default" and schema.has_etypes:
        return Typed if schema.has_ntypes else Relational
    return PRESETS[name]


def stored_preset(stored: dict[str, Any], schema: Schema) -> Preset:
    """From `as_json`. Older runs also stored the fields of other presets."""
    cls = preset_class(stored["preset"], schema)
    known = {field.name: stored[field.name] for field in fields(cls) if field.name in stored}
    for name in known.keys() & {"fanouts", "gains"}:
        known[name] = tuple(known[name])
    return cls(**known)


def resolve(settings: TrainSettings, shape: Shape) -> Preset:
    if settings.no_features:
        shape = replace(shape, feature_width=0, sparse_features=False)
    if settings.no_table and not shape.feature_width:
        raise UserError("--no-table needs features, and this graph has none; prepare with --nodes")
    if settings.decoder == "pair" and shape.edges < LEAST_EDGES_FOR_PAIR:
        raise UserError(
            f"--decoder pair needs {LEAST_EDGES_FOR_PAIR} training edges to learn from, and this "
            f"graph has {shape.edges}; drop the flag"
        )
    preset = preset_class(settings.preset, shape.schema).resolve(settings, shape)
    if settings.patience is not None:
        preset = replace(preset, patience=settings.patience)
    cls = find_encoder(settings.encoder)
    if cls:
        return _with_encoder(preset, settings, cls, shape.schema)
    return preset.in_time(settings, shape)


def _with_encoder(
    preset: Preset, settings: TrainSettings, cls: EncoderClass, schema: Schema
) -> Preset:
    """The preset's loss and schedule around the user's layers. They read features or a table."""
    learned_inputs = preset.sparse_features or not preset.feature_width
    hidden = (settings.hidden or preset.hidden or preset.dim) if learned_inputs else 0
    preset = replace(
        preset.for_custom_encoder(),
        encoder=cls.__name__,
        encoder_args=settings.encoder_args or {},
        hidden=hidden,
        table_width=0 if preset.feature_width else hidden,
        hide_targets=True,
    )
    with seeded(preset.seed):
        depth = tried_depth(preset.encoder_spec(cls, schema))
    fanouts = fanouts_of(settings, (CUSTOM_FANOUT,) * depth)
    if len(fanouts) != depth:
        raise UserError(f"--fanout has {len(fanouts)} hops, and {cls.__name__} has {depth} layers")
    return replace(preset, fanouts=fanouts)


def continued(settings: TrainSettings, shape: Shape, earlier: Preset) -> Preset:
    """For --init-from: the earlier encoder, with short steps that keep its vector space."""
    earlier.check_encoder(find_encoder(settings.encoder))
    plain = TrainSettings()
    kept = {name: earlier.as_json()[name] for name in ("preset", "model", "decoder", "dim")}
    kept |= {"hidden": earlier.hidden or None, "no_features": not earlier.feature_width}
    kept |= {"no_table": not earlier.table_width, "encoder_args": earlier.encoder_args or None}
    for name, value in kept.items():
        if getattr(settings, name) not in (value, getattr(plain, name)):
            raise UserError(f"{flag(name)} differs from the run in --init-from; leave it out")
    fanouts = fanouts_of(settings, earlier.fanouts)
    if len(fanouts) != len(earlier.fanouts):
        raise UserError(f"--fanout must have the {len(earlier.fanouts)} hops of --init-from")
    earlier.check(settings)
    in_order = bool(earlier.recency.gains)  # whatever this graph would choose
    fresh = resolve(replace(settings, **kept), replace(shape, repeats=in_order))
    return replace(
        fresh.slowed(UPDATE_RATE if settings.lr is None else 1).continuing(earlier, settings),
        table_width=earlier.table_width,
        fanouts=fanouts,
        carries_score_weights=True,
        step_budget=fresh.step_budget // 4,
        patience=min(fresh.patience, 2) if settings.patience is None else settings.patience,
    )
