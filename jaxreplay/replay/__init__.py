"""`Replay`: a buffer that owns its state, for programs in plain Python and with threads."""
