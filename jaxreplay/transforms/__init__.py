"""Functions from batches to a batch: `hindsight` and `mix`."""
