"""Benchmarks. Run each as `python -m benchmarks.NAME`; docs/benchmarks.md has their results."""
