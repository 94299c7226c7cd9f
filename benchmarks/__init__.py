"""Speed and learning benchmarks. None of them is a test."""
