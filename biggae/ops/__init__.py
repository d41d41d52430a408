"""The sparse matrix type, and the tuned kernels that work on it."""
