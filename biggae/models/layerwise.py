"""Exact inference: an encoder's layers over the whole graph, one at a time."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from biggae.errors import BiggaeError
from biggae.kernels import Csr, FeatureStore, WholeGraph
from biggae.kernels.draws import MAX_LOGSTD
from biggae.models.decoders.base import Decoder
from biggae.models.encoders.base import Encoder, State
from biggae.models.gae import GAE

Reader = Callable[[Csr], Tensor]  # gives a matrix's product with the table


class Layerwise:
    """Each layer but the last is computed for all nodes, by chunks. Results come to the host."""

    @torch.no_grad()
    def __init__(
        self, model: GAE, graph: WholeGraph, x: FeatureStore | None, table: Reader | None
    ) -> None:
        self.encoder: Encoder = model.eval().encoder
        self.decoder: Decoder = model.decoder
        self.graph, self.chunks, self._x, self.table = graph, graph.chunks, x, table
        self._h = self._for_all_nodes(self._inputs, {})
        for index in range(model.encoder.depth - 1):
            self._h = self._for_all_nodes(partial(self._layer, index), self._h)

    @torch.no_grad()
    def embeddings(self, rows: slice) -> Tensor:
        nodes, means = self._nodes(rows), self.encoder.means(self._last(rows))
        a_hat = self.graph.a_hat
        parts = self.decoder.parts(means, nodes, a_hat.degrees(nodes), a_hat.trends_of(nodes))
        z = self.decoder.joined(parts).cpu()
        if not (z.sum().isfinite() or z.isfinite().all()):
            raise BiggaeError("the embeddings overflow; rescale the features or lower --lr")
        return z

    @torch.no_grad()
    def sigmas(self, rows: slice) -> Tensor:
        """A variational model's standard deviation of each coordinate."""
        _, logstds = self.encoder.posterior(self._last(rows))
        sigmas = [logstd.clamp(max=MAX_LOGSTD).exp() for logstd in logstds]
        return self.decoder.joined(self.decoder.stddevs(sigmas)).cpu()

    def matrix(self) -> Tensor:
        return self.graph.fill(self.embeddings)

    @cached_property
    def widths(self) -> list[int]:
        """Of the encoder's parts."""
        return [part.shape[1] for part in self.encoder.means(self._last(slice(0, 1)))]

    def parts(self) -> Tensor:
        """The encoder's parts, side by side, before the decoder weighs them."""
        return self.graph.fill(lambda rows: torch.cat(self.encoder.means(self._last(rows)), dim=1))

    def messages(self) -> Tensor:
        """What each node adds to its neighbours' parts."""

        def of_chunk(rows: slice) -> Tensor:
            h = {name: matrix[rows] for name, matrix in self._h.items()}
            table = self.table and self.table(Csr.selecting(self._nodes(rows)))
            parts = self.encoder.messages(h, table) or self.encoder.means(self._last(rows))
            return torch.cat(parts, dim=1)

        return self.graph.fill(of_chunk)

    def lengths(self) -> np.ndarray | None:
        """Of each node's parts before they were scaled, if the encoder tells."""
        of_chunk: Any = lambda rows: self.encoder.lengths(self._last(rows))  # noqa: E731
        return None if of_chunk(slice(0, 1)) is None else self.graph.fill(of_chunk).numpy()

    def _last(self, rows: slice) -> State:
        return self._layer(self.encoder.depth - 1, rows)

    def _nodes(self, rows: slice) -> Tensor:
        return torch.arange(rows.start, rows.stop, device=self.graph.a_hat.device)

    def _inputs(self, rows: slice) -> State:
        encoder, x, table = self.encoder, self._x, self.table
        if x and encoder.precomputed:
            assert isinstance(x.matrix, Tensor)
            return encoder.inputs(self.graph.chunk(rows).aggregate(x.matrix), None)
        wanted = table and encoder.table_layer is None
        read = table(Csr.selecting(self._nodes(rows))) if table and wanted else None
        return encoder.inputs(x.chunk(rows) if x else None, read)

    def _layer(self, index: int, rows: slice) -> State:
        encoder, chunk, read = self.encoder, self.graph.chunk(rows), None
        if self.table and index == encoder.table_layer:
            read = self.table(chunk.plus_identity(encoder.self_weight))
        return encoder.layer(index, chunk, self._h, read)

    def _for_all_nodes(self, compute: Callable[[slice], State], before: State) -> State:
        h: State = {}
        for rows in self.graph.chunks:
            for name, part in compute(rows).items():
                if name in before and part.is_set_to(before[name][rows]):
                    h[name] = before[name]  # passed on as it is, so it needs no copy
                    continue
                if name not in h:
                    h[name] = self.graph.empty(part.shape[1])
                h[name][rows] = part
        return h
