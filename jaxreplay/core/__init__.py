"""The state, and the calls on it that join the storage, a view and a sampler."""
