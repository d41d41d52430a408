"""Read users' files, map ids, split the edges and store the graph."""
