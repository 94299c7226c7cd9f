"""Suites that measure the time and memory of the package's calls."""
