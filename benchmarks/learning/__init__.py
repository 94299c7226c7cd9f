"""The buffer's share of a learner's time, and the scores that the examples must reach."""
