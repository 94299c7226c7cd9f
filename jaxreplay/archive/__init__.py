"""Records that stand alone, kept as a reservoir or by score."""
