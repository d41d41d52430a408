"""From flags to a plan, and from a plan to its model, through the preset's recipe."""

from dataclasses import replace

from biggae.config import TrainSettings, flag
from biggae.errors import UserError
from biggae.graph.folder import Graph
from biggae.nn.autoencoder import AutoEncoder, seeded
from biggae.nn.encoders.custom import CustomEncoder, EncoderClass, find_encoder, tried_depth
from biggae.recipes.base import Recipe, fanouts_of
from biggae.recipes.default import DefaultRecipe
from biggae.recipes.paper import PaperRecipe
from biggae.recipes.plan import Plan, Shape
from biggae.recipes.relational import RelationalRecipe

RECIPES: dict[str, Recipe] = {"default": DefaultRecipe(), "paper": PaperRecipe()}
TYPED_RECIPES: dict[str, Recipe] = {"default": RelationalRecipe()}
CUSTOM_FANOUT = 10
LEAST_EDGES_FOR_PAIR = 100


def recipe_of(chosen: TrainSettings | Plan, typed: bool = False) -> Recipe:
    if not getattr(chosen, "typed", typed):
        return RECIPES[chosen.preset]
    if chosen.preset not in TYPED_RECIPES:
        raise UserError(f"--preset {chosen.preset} knows no --directed and no --relation; drop it")
    return TYPED_RECIPES[chosen.preset]


def resolve(settings: TrainSettings, shape: Shape) -> Plan:
    if settings.no_features:
        shape = replace(shape, feature_width=0, sparse_features=False)
    if settings.no_table and not shape.feature_width:
        raise UserError("--no-table needs features, and this graph has none; prepare with --nodes")
    if settings.decoder == "pair" and shape.edges < LEAST_EDGES_FOR_PAIR:
        raise UserError(
            f"--decoder pair needs {LEAST_EDGES_FOR_PAIR} training edges to learn from, and this "
            f"graph has {shape.edges}; drop the flag"
        )
    plan = recipe_of(settings, bool(shape.types)).plan(settings, shape)
    kind = find_encoder(settings.encoder)
    return _with_encoder(plan, settings, kind) if kind else plan


def _with_encoder(plan: Plan, settings: TrainSettings, kind: EncoderClass) -> Plan:
    """The preset's loss and schedule around the user's layers. They read features or a table."""
    learned_inputs = plan.sparse_features or not plan.feature_width
    hidden = (settings.hidden or plan.hidden or plan.dim) if learned_inputs else 0
    with seeded(plan.seed):
        depth = tried_depth(
            kind, hidden or plan.feature_width, plan.dim - plan.popularity, plan.typed
        )
    fanouts = fanouts_of(settings, (CUSTOM_FANOUT,) * depth)
    if len(fanouts) != depth:
        raise UserError(f"--fanout has {len(fanouts)} hops, and {kind.__name__} has {depth} layers")
    return replace(
        plan,
        encoder=kind.__name__,
        hidden=hidden,
        table_width=0 if plan.feature_width else hidden,
        smoothing=0 if plan.feature_width else plan.smoothing,
        fanouts=fanouts,
        precompute=False,
        hide_targets=True,
    )


def continued(settings: TrainSettings, shape: Shape, earlier: Plan) -> Plan:
    """The plan of --init-from: the earlier encoder, with short steps that keep its vector space."""
    check_encoder(earlier, find_encoder(settings.encoder))
    plain = TrainSettings()
    kept = {name: getattr(earlier, name) for name in ("preset", "model", "decoder", "dim")}
    kept |= {"hidden": earlier.hidden or None, "no_features": not earlier.feature_width}
    kept |= {"no_table": not earlier.table_width}
    for name, value in kept.items():
        if getattr(settings, name) not in (value, getattr(plain, name)):
            raise UserError(f"{flag(name)} differs from the run in --init-from; leave it out")
    fanouts = fanouts_of(settings, earlier.fanouts)
    if len(fanouts) != len(earlier.fanouts):
        raise UserError(f"--fanout must have the {len(earlier.fanouts)} hops of --init-from")
    fresh = resolve(replace(settings, **kept), shape)
    gentler = 0.25 if settings.lr is None else 1
    return replace(
        fresh,
        table_width=earlier.table_width,
        fanouts=fanouts,
        lr=gentler * fresh.lr,
        table_lr=gentler * fresh.table_lr,
        relation_lr=gentler * fresh.relation_lr,
        step_budget=fresh.step_budget // 4,
        patience=min(fresh.patience, 2),
        smoothing=0,
        own_weight=earlier.own_weight,
        temperature=earlier.temperature,
    )


def build_model(plan: Plan, graph: Graph, kind: EncoderClass | None = None) -> AutoEncoder:
    """`kind` is the user's own encoder, which only the user may name."""
    check_encoder(plan, kind)
    recipe = recipe_of(plan)
    with seeded(plan.seed):
        decoder = recipe.decoder(plan, graph)
        if kind is None:
            return AutoEncoder(recipe.encoder(plan, graph), decoder)
        sparse = plan.feature_width * plan.sparse_features
        encoder = CustomEncoder(
            kind, *plan.encoder_widths, sparse, plan.variational, decoder.unit_length
        )
    return AutoEncoder(encoder, decoder)


def check_encoder(plan: Plan, kind: EncoderClass | None) -> None:
    if (kind and kind.__name__) != plan.encoder:
        if plan.encoder is None:
            raise UserError("this run has a preset's encoder; drop --encoder")
        raise UserError(
            f"this run has its own encoder, and opening a run imports nothing by itself; give "
            f"--encoder MODULE:{plan.encoder}"
        )
