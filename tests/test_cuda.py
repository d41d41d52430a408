import warnings

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import biggae
from biggae.training.ranks import Ranks
from tests.helpers import SAMPLERS, assert_learned, cli, finish, torchrun, trainer_for
from tests.rank_worker import gradients_of
from tests.test_ranks import check_ranks_agree, resplit

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU"),
]
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


@pytest.mark.parametrize("home", [GPU, CPU])
@pytest.mark.parametrize("kind", ["dense", "sparse", "weighted", "two-sided"])
def test_gradients_equal_the_cpus(graphs, kind, home):
    flags = {"dim": 17, "fanout": "-1", "changes": {"smoothing": 0}}
    found = gradients_of(trainer_for(graphs[kind], ranks=Ranks(device=GPU), home=home, **flags))
    expected = gradients_of(trainer_for(graphs[kind], **flags))
    assert_close(found, expected, check_device=False, rtol=1e-3, atol=1e-5)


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


def test_only_building_a_batch_waits_for_the_host(graphs):
    trainer = trainer_for(graphs["dense"], ranks=Ranks(device=GPU), home=GPU, dim=17)
    batches = trainer.batches(0)
    trainer.step(*next(batches), 1)
    batch = next(batches)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.step(*batch, 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(loss.item())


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
