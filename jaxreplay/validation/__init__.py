"""Checks of what users pass in. Each error gives the place, the problem and the fix."""
