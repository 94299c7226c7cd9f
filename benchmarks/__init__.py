"""Benchmarks of speed, memory and learning. docs/performance.md says how to run them."""
