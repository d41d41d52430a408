"""N-Triples, through Oxigraph's parser."""

import pyarrow as pa

from biggae.console import log
from biggae.io.readers.base import File, from_extra, reading
from biggae.io.source import Source, table_source
from biggae.io.text import BLOCK, text_blocks

SCHEMA = pa.schema(dict.fromkeys(["subject", "predicate", "object"], pa.string()))


def n_triples(file: File) -> Source:
    """Ids are the terms as the file writes them. A literal is a value of its subject, no node."""
    rdf = from_extra("pyoxigraph", "formats", file.name)
    tables, literals = [SCHEMA.empty_table()], 0
    for before, block in text_blocks(file.path, file.name, file.settings.encoding, BLOCK):
        with reading(file.name + f", after line {before:,}," * bool(before), "N-Triples"):
            triples = list(rdf.parse(block, rdf.RdfFormat.N_TRIPLES, lenient=True))
        edges = [triple for triple in triples if not isinstance(triple.object, rdf.Literal)]
        terms = {name: [str(getattr(edge, name)) for edge in edges] for name in SCHEMA.names}
        tables.append(pa.table(terms, SCHEMA))
        literals += len(triples) - len(edges)
    if literals:
        log.info(f"{literals:,} triples of {file.name} end in a literal, and are no edges")
    return table_source(pa.concat_tables(tables), file.name, "N-Triples")
