"""Samplers, which choose the steps that are sampled."""
