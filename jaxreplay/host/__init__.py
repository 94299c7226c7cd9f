"""Stepping envs on the host, and handing their steps to the device."""
