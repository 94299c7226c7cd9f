"""What is read at a drawn step."""
