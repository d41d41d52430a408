import os
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import biggae
from biggae.training.ranks import Ranks, repeatable
from biggae.training.sizing import ON_HOST, Homes
from tests.back_ends import needs_triton
from tests.helpers import SAMPLERS, assert_learned, cli, embedded_bytes, finish, torchrun
from tests.stand_in import same_noise_in_each_row
from tests.test_gpu_step import CASES, after_steps, assert_same_steps, trainer_of
from tests.test_ranks import check_ranks_agree, resplit

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU"),
]
GPU = torch.device("cuda", 0)
THERE = {"ranks": Ranks(device=GPU), "homes": Homes(GPU, GPU)}
TRITON, CUDA_GRAPH = {"BIGGAE_TRITON": "1"}, {"BIGGAE_CUDA_GRAPH": "1"}


@pytest.fixture(params=["torch", pytest.param("triton", marks=needs_triton)])
def back_end(request):
    with patch.dict(os.environ, TRITON if request.param == "triton" else {}), repeatable(GPU):
        yield


@pytest.fixture
def build(graphs, typed_graphs, restricted_graphs, timed_graphs):
    families = graphs, typed_graphs, restricted_graphs, timed_graphs
    return lambda case, **where: trainer_of(case, families, **where)


@pytest.mark.parametrize("case", CASES)
def test_steps_equal_the_cpus(build, back_end, case):
    with same_noise_in_each_row():
        assert_same_steps(build(case), after_steps(build(case, **THERE), 2))


@pytest.mark.parametrize("homes", [ON_HOST, ON_HOST._replace(table=GPU)])
@pytest.mark.parametrize("case", ["default, features", "paper", "relational"])
def test_steps_from_the_hosts_batches_equal_the_cpus(build, back_end, case, homes):
    with same_noise_in_each_row():
        there = build(case, ranks=THERE["ranks"], homes=homes)
        assert_same_steps(build(case), after_steps(there, 2))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("case", CASES)
def test_a_step_never_waits_for_the_host(build, back_end, case):
    next(steps := build(case, **THERE).steps(0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = next(steps)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("case", CASES)
def test_a_replayed_step_gives_the_same_bytes(build, back_end, case):
    expected = after_steps(build(case, **THERE), 6)
    with patch.dict(os.environ, CUDA_GRAPH):
        assert_close(after_steps(build(case, **THERE), 6), expected, atol=0, rtol=0)


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("switches", [{}, CUDA_GRAPH], ids=["launched", "replayed"])
def test_a_resumed_run_has_an_unbroken_ones_bytes(learnable, tmp_path, back_end, preset, switches):
    flags = {"preset": preset, "model": "vgae", "dim": 16, "device": "cuda"}
    with patch.dict(os.environ, switches):
        for name, steps in (("whole", 100), ("parts", 33), ("parts", 100)):
            biggae.train(learnable["bare"].path, tmp_path / name, steps=steps, **flags)
    assert embedded_bytes(tmp_path / "parts") == embedded_bytes(tmp_path / "whole")
    assert_learned(tmp_path / "parts")


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("bf16", [False, True])
def test_checkpoints_move_between_devices(learnable, tmp_path, sampler, preset, bf16):
    flags = {"preset": preset, "model": "vgae", "dim": 16, "sampler": sampler, "bf16": bf16}
    for steps, device in ((30, "cuda"), (60, "cpu"), (100, "cuda")):
        biggae.train(learnable["dense"].path, tmp_path, steps=steps, device=device, **flags)
    assert_learned(tmp_path)


@pytest.mark.parametrize("name", ["sparse", "two-sided", "weighted pair"])
def test_answers_equal_the_cpus(runs, name):
    there, here = (biggae.load(runs[name], device=device) for device in ("cuda", "cpu"))
    assert there.scorer.first_stage.device == GPU
    assert_close(there.z, here.z, rtol=1e-3, atol=1e-4)
    scores = (model.recommend(top=3)["score"].to_numpy().copy() for model in (there, here))
    assert_close(*scores, rtol=1e-2, atol=1e-2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL between ranks needs two GPUs")
def test_nccl_ranks_stay_identical_and_resume_exactly(learnable, tmp_path):
    resplit(tmp_path)
    finish(torchrun(2, "-m", "tests.rank_worker", learnable["dense"].path, tmp_path, "cuda"))
    check_ranks_agree(tmp_path, 2)


def test_out_of_memory_names_the_flags(graphs, tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        found = cli("train", graphs["dense"].path, "-o", tmp_path, "--dim=8192")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert found.status == 1 and "--batch-size" in found.stderr
