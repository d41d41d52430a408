"""Compile every Triton kernel without a GPU, as training calls it: `python -m … 80 90`."""

import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock, patch

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

from biggae.training.smoothing import Smoother
from biggae.training.start import _fill_with_noise
from tests.helpers import communities, of_each_kind, restricted_of_each_kind, typed_of_each_kind
from tests.logs import timed_of_each_kind
from tests.stand_in import DEVICE, THERE, Elsewhere, standing_in
from tests.test_gpu_step import CASES, trainer_of


def main(capabilities):
    binaries, driver = {}, Mock()
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, programs, given, named):
        held = tree_map_only(Elsewhere, lambda tensor: tensor.held, given)
        for capability in capabilities:
            driver.get_current_device.return_value = capability  # by which Triton keeps them apart
            driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
            built = kernel.warmup(*held, grid=(programs,), **named)
            assert f".target sm_{capability}" in built.asm["ptx"] and built.asm["cubin"]
            binaries[built.hash] = kernel

    with tempfile.TemporaryDirectory() as folder:
        graphs = of_each_kind(Path(folder), communities(), communities())
        typed = typed_of_each_kind(Path(folder, "typed"))
        restricted = restricted_of_each_kind(Path(folder, "restricted"))
        timed = timed_of_each_kind(Path(folder, "timed"))
        for case in CASES:
            with standing_in(2**40):
                trainer = trainer_of(case, (graphs, typed, restricted, timed), **THERE)
                steps = trainer.steps(0)
                next(steps)
            with (
                standing_in(2**40, triton=True),
                patch("biggae.kernels.gpu.launch.start", compile_only),
                patch("torch.Tensor.new_empty", torch.Tensor.new_zeros),  # since none runs
            ):
                next(steps)
                if trainer.table:
                    _fill_with_noise(trainer, trainer.table)
                    Smoother(trainer.table, trainer.sampler.a_hat, trainer.graph.schema)._phase(
                        torch.arange(5, device=DEVICE)
                    )
    print(f"{len(binaries)} binaries of {len(set(binaries.values()))} kernels")


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])))
