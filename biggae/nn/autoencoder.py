"""An encoder and a decoder, run over sampled blocks or over the whole graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from biggae.nn.decoders.base import Decoder
from biggae.nn.encoders.base import Encoder, State
from biggae.ops.draws import MAX_LOGSTD
from biggae.ops.features import FeatureStore
from biggae.ops.propagation import WholeGraph
from biggae.ops.sparse import Compacted, Csr
from biggae.sampling.batches import Batch, Neighbourhood

Reader = Callable[[Csr], Tensor]  # gives a matrix's product with the table


class AutoEncoder(nn.Module):
    def __init__(self, encoder: Encoder, decoder: Decoder) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    def weights(self) -> dict[str, Tensor]:
        """The live tensors, under their stored names."""
        return self.encoder.state_dict() | self.decoder.state_dict()

    def trainable(self) -> dict[str, nn.Parameter]:
        named = (*self.encoder.named_parameters(), *self.decoder.named_parameters())
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def forward(self, batch: Batch, table_rows: Tensor | None) -> Tensor:
        """The loss of a batch. `table_rows` are the product that `table_entries` asks for."""
        with seeded(batch.noise_seed + 1, batch.seen.nodes.device):  # for a user's dropout
            h = self._through_blocks(batch.seen, table_rows)
        means = self.encoder.means(h)
        return self.decoder.loss(means, self.encoder.logstds(h, means), batch)

    def parts(self, seen: Neighbourhood, table_rows: Tensor | None) -> list[Tensor]:
        """The parts of the nodes' embeddings, before the decoder weighs them."""
        means = self.encoder.means(self._through_blocks(seen, table_rows))
        return self.decoder.parts(means, seen.nodes, seen.degrees)

    def table_entries(self, seen: Neighbourhood) -> tuple[Csr, Compacted | None]:
        """The matrix whose product with the table the encoder takes, and it compacted, if known."""
        encoder = self.encoder
        block = seen.blocks[encoder.depth - 1 - (encoder.table_layer or 0)]
        if encoder.table_layer is None:
            return Csr.selecting(block.inputs.used), None
        weight = encoder.trained_own_weight if self.training else encoder.own_weight
        return block.plus_identity(weight), None if weight else block.compacted

    def _through_blocks(self, seen: Neighbourhood, table_rows: Tensor | None) -> State:
        encoder = self.encoder
        h = encoder.inputs(seen.x, table_rows if encoder.table_layer is None else None)
        for index, block in enumerate(reversed(seen.blocks[: encoder.depth])):
            h = encoder.layer(index, block, h, table_rows if index == encoder.table_layer else None)
        return h


class Layerwise:
    """Exact embeddings. Each layer but the last is computed for all nodes, a span at a time."""

    @torch.no_grad()
    def __init__(
        self, model: AutoEncoder, graph: WholeGraph, x: FeatureStore | None, table: Reader | None
    ) -> None:
        self.graph, self._model, self._x, self._table = graph, model.eval(), x, table
        self._h = self._for_all_nodes(self._inputs, {})
        for index in range(model.encoder.depth - 1):
            self._h = self._for_all_nodes(partial(self._layer, index), self._h)

    @torch.no_grad()
    def embeddings(self, rows: slice) -> Tensor:
        decoder, means = self._model.decoder, self.means(rows)
        nodes = self._nodes(rows)
        return decoder.joined(decoder.parts(means, nodes, self.graph.a_hat.degrees(nodes)))

    @torch.no_grad()
    def means(self, rows: slice) -> list[Tensor]:
        """The encoder's parts, before the decoder weighs them."""
        encoder = self._model.encoder
        return encoder.means(self._layer(encoder.depth - 1, rows))

    @torch.no_grad()
    def messages(self, rows: slice) -> list[Tensor]:
        h = {name: matrix[rows] for name, matrix in self._h.items()}
        table = self._table and self._table(Csr.selecting(self._nodes(rows)))
        return self._model.encoder.messages(h, table) or self.means(rows)

    @torch.no_grad()
    def lengths(self, rows: slice) -> Tensor | None:
        encoder = self._model.encoder
        return encoder.lengths(self._layer(encoder.depth - 1, rows))

    @torch.no_grad()
    def sigmas(self, rows: slice) -> Tensor:
        """A variational model's standard deviation of each coordinate."""
        encoder, decoder = self._model.encoder, self._model.decoder
        h = self._layer(encoder.depth - 1, rows)
        logstds = encoder.logstds(h, encoder.means(h))
        return decoder.joined(decoder.spreads([s.clamp(max=MAX_LOGSTD).exp() for s in logstds]))

    def _nodes(self, rows: slice) -> Tensor:
        return torch.arange(rows.start, rows.stop, device=self.graph.a_hat.device)

    def _inputs(self, rows: slice) -> State:
        encoder, x, table = self._model.encoder, self._x, self._table
        if x and encoder.precomputed:
            assert isinstance(x.matrix, Tensor)
            return encoder.inputs(self.graph.span(rows).aggregate(x.matrix), None)
        own = (
            table(Csr.selecting(self._nodes(rows)))
            if table and encoder.table_layer is None
            else None
        )
        return encoder.inputs(x.span(rows) if x else None, own)

    def _layer(self, index: int, rows: slice) -> State:
        encoder, span, read = self._model.encoder, self.graph.span(rows), None
        if self._table and index == encoder.table_layer:
            read = self._table(span.plus_identity(encoder.own_weight))
        return encoder.layer(index, span, self._h, read)

    def _for_all_nodes(self, compute: Callable[[slice], State], before: State) -> State:
        h: State = {}
        for rows in self.graph.spans:
            for name, part in compute(rows).items():
                if name in before and part.is_set_to(before[name][rows]):
                    h[name] = before[name]  # passed on as it is, so it needs no copy
                    continue
                if name not in h:
                    h[name] = self.graph.empty(part.shape[1])
                h[name][rows] = part
        return h


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators for a while, and leave the user's own draws undisturbed."""
    gpus = [device] if device and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield
