"""The training loop, its ranks, optimisers and checkpoints."""
