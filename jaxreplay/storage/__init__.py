"""Per env, a dense ring of steps, each pointing into a ring of frames."""
