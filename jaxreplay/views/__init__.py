"""What is read at a sampled step."""
