"""What tells that a user's encoder has been edited since it was trained."""

import inspect
import io
import tokenize
import zlib
from typing import Any

import numpy as np
import torch

from biggae.nn.autoencoder import seeded
from biggae.nn.encoders.custom import CustomEncoder, EncoderClass, trial_pass

Fingerprint = dict[str, Any]
TOLERANCE = 1e-3  # far above what another processor's rounding makes


def fingerprint(kind: EncoderClass, in_dim: int, out_dim: int, typed: bool) -> Fingerprint:
    """Its outputs under fixed weights follow helpers and constants too, wherever they lie."""
    with seeded(0), torch.no_grad():
        encoder = CustomEncoder(kind, in_dim, out_dim, 0, variational=False, unit_length=False)
        for name, weight in encoder.named_parameters():  # not by a library's own initialiser
            draws = np.random.default_rng(zlib.crc32(name.encode())).random(tuple(weight.shape))
            weight.copy_(torch.tensor(2 * draws - 0.9) / max(weight.shape, default=1) ** 0.5)
        z = trial_pass(encoder, in_dim, typed).nan_to_num().double()
    outputs = [z.norm(dim=1), z @ torch.arange(out_dim).cos().double()]
    return {"outputs": torch.cat(outputs).tolist(), "source": _source_checksum(kind)}


def computes_alike(before: Fingerprint, now: Fingerprint) -> bool:
    first, second = np.array(before["outputs"]), np.array(now["outputs"])
    return bool(np.abs(first - second).max() <= TOLERANCE * np.abs(first).max())


def reads_alike(before: Fingerprint, now: Fingerprint) -> bool:
    return before["source"] == now["source"] or None in (before["source"], now["source"])


def _source_checksum(kind: Any) -> int | None:
    """Of its methods, without comments and spacing. None where Python keeps no source."""
    classes = (own for own in kind.__mro__ if not own.__module__.startswith(("torch.", "dgl.")))
    methods = (m for own in classes for _, m in sorted(vars(own).items()) if inspect.isfunction(m))
    try:
        text = io.StringIO("".join(map(inspect.getsource, methods)))
        tokens = [
            t.string for t in tokenize.generate_tokens(text.readline) if t.type != tokenize.COMMENT
        ]
    except (OSError, SyntaxError, tokenize.TokenError):
        return None
    return zlib.crc32("".join("".join(tokens).split()).encode())
