"""A step on a GPU, as the stand-in sees it: what it launches, waits for and copies."""

import pytest
import torch
from torch.testing import assert_close

from biggae.training.sizing import ON_HOST
from tests.back_ends import needs_triton
from tests.helpers import trainer_for
from tests.stand_in import DEVICE, THERE, noting, same_noise_in_each_row, standing_in

FEW = {"dim": 9, "negatives": 8, "batch_size": 6, "fanout": "2"}  # so that ids outnumber places
MANY = {"dim": 9, "negatives": 300, "batch_size": 150}  # and the other way round
PAPER, HUBS = {"preset": "paper", "model": "vgae"}, {"hub_negatives": 8, "smoothing": 0}
LARGE = HUBS | {"least_temperature": 0.02, "prior_weight": 0.7, "degree_discount": 0.5}
TYPED = HUBS | {"etype_negatives": 8}
CASES = {  # a graph, flags, and changes to the preset
    "default": ("bare", FEW, LARGE),
    "default, many": ("weighted", MANY | {"model": "vgae"}, LARGE),
    "default, features": ("sparse", FEW, LARGE),
    "default, all neighbours": ("dense", FEW | {"fanout": "-1,2"}, HUBS),
    "default, two sides": ("two-sided", FEW | {"half_table": True}, HUBS),
    "nodes": ("sparse", FEW | {"preset": "nodes", "model": "vgae"}, HUBS),
    "paper": ("bare", FEW | PAPER, {"run_length": 4}),
    "paper, many": ("bare", MANY | PAPER | {"fanout": "1"}, {}),
    "paper, sparse features": ("sparse", FEW | PAPER | {"negatives": 2, "fanout": "1"}, {}),
    "paper, two sides": ("two-sided", MANY | {"preset": "paper"}, {}),
    "relational": ("triples", FEW, TYPED),
    "relational, directed": ("directed", MANY | {"fanout": "3"}, {"smoothing": 0}),
    "relational, symmetric": ("symmetric", FEW, TYPED),
    "relational, two sides": ("two-sided", FEW, TYPED),
    "restricted": ("plain", FEW, LARGE),
    "restricted, paper": ("two-sided", FEW | PAPER, {}),
    "restricted, node types": ("typed", FEW, HUBS | {"near_negatives": True}),
    "timed": ("two-sided, repeats", FEW, LARGE | {"near_negatives": True}),
    "timed, what follows": ("two-sided", FEW | {"fanout": "1"}, HUBS),
    "timed, one side": ("undirected", MANY | {"fanout": "-1"}, HUBS | {"near_negatives": True}),
    "timed, two roles": ("directed, repeats", FEW | {"dim": 18}, TYPED),
    "timed, node types": ("typed, repeats", FEW, HUBS),
}
MOST_LAUNCHES = {"default": 119, "default, features": 221, "paper": 144, "relational": 180}
MOST_LAUNCHES["restricted, node types"] = 361
MOST_LAUNCHES |= {"timed": 165, "timed, two roles": 279}
FAMILIES = {"relational": 1, "restricted": 2, "timed": 3}  # of graphs, after the plain ones
BACK_ENDS = ["torch", pytest.param("triton", marks=needs_triton)]


def trainer_of(case, families, **where):
    kind, flags, changes = CASES[case]
    graph = families[FAMILIES.get(case.split(",")[0], 0)][kind]
    return trainer_for(graph, changes, sampler="torch", **flags, **where)


@pytest.fixture
def build(graphs, typed_graphs, restricted_graphs, timed_graphs):
    families = graphs, typed_graphs, restricted_graphs, timed_graphs
    return lambda case, **where: trainer_of(case, families, **where)


def after_steps(trainer, count, first=0):
    """The losses, the weights and the optimisers' state."""
    losses = [loss.cpu() for _, loss in zip(range(count), trainer.steps(first), strict=False)]
    state = trainer.weights() | trainer.optimiser_state()
    return losses, {name: tensor.detach().cpu().clone() for name, tensor in state.items()}


def assert_same_steps(trainer, found):
    """As this trainer's, which must have changed something."""
    before, expected = after_steps(trainer, 0)[1], after_steps(trainer, len(found[0]))
    for state in (before, expected[1], found[1]):
        # Adam magnifies the rounding of a gradient that cancels. Its moments are still compared.
        state.pop("relation_slopes", None)
    rounding = 0.01 if trainer.preset.half_table else 2e-4
    assert_close(found, expected, atol=rounding, rtol=10 * rounding)
    learned = "table" if trainer.table else "first"
    assert not found[1][learned].allclose(before[learned], 10 * rounding, rounding)


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("case", CASES)
def test_steps_there_equal_steps_here(build, case, back_end):
    with same_noise_in_each_row():
        with standing_in(2**40, triton=back_end == "triton"):
            found = after_steps(build(case, **THERE), 2)
        assert_same_steps(build(case), found)


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("case", MOST_LAUNCHES)
def test_a_step_never_waits_copies_nothing_and_keeps_its_shapes(build, case, back_end):
    with standing_in(2**40, triton=back_end == "triton"):
        steps, ledgers = build(case, **THERE).steps(0), []
        next(steps)
        for _ in range(3):
            with noting() as ledger:
                next(steps)
            ledgers.append(ledger)
    assert [(ledger.waits, ledger.bytes_copied) for ledger in ledgers] == [([], 0)] * 3
    # `full` makes the step's number, and no other number may differ either.
    first, *others = ([x for x in ledger.launches if x[0] != "full"] for ledger in ledgers)
    assert len(first) > 100 and others == [first, first]
    assert back_end == "torch" or len(ledgers[0].launches) <= MOST_LAUNCHES[case]


def test_the_stand_in_notices_waits_and_copies():
    with standing_in(0):
        there = torch.arange(4, device=DEVICE)
        for wait in (torch.unique, torch.nonzero, torch.repeat_interleave, torch.Tensor.cpu, list):
            with noting() as ledger:
                list(map(int, there)) if wait is list else wait(there)
            assert ledger.waits, wait
        with noting() as ledger:
            torch.arange(5).to(DEVICE, non_blocking=True)
            there.repeat_interleave(there, output_size=6)
    assert (ledger.waits, ledger.bytes_copied) == ([], 40)


@pytest.mark.parametrize("case", CASES)
def test_a_replayed_step_gives_the_same_bytes(build, case):
    with standing_in(2**40):
        expected = after_steps(build(case, **THERE), 5, first=3)
    with standing_in(2**40, cuda_graph=True), noting() as ledger:
        found = after_steps(build(case, **THERE), 5, first=3)
    assert [name for name, _ in ledger.launches].count("graph") == 3
    assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("homes", [ON_HOST, ON_HOST._replace(table=DEVICE)])
def test_with_the_graph_on_the_host_batches_are_sent_without_waiting(build, homes):
    with standing_in(2**40), noting() as ledger:
        trainer = build("default, features", ranks=THERE["ranks"], homes=homes)
        ledger.waits.clear()
        next(trainer.steps(0))
    assert len(ledger.waits) == (homes == ON_HOST)  # for the gradient of a table that is there
