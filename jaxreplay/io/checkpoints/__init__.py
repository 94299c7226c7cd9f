"""`save` and `load`. The format is specified in docs/saving.md."""
