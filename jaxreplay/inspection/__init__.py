"""Looking into a buffer: `describe`, `stats`, `check`, `split` and `assert_in_place`."""
