"""Edge batches and neighbour blocks. The only package that imports DGL."""
