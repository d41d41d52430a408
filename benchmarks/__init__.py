"""Benchmarks. Run each as `python -m benchmarks.NAME`; docs/performance.md says how."""
