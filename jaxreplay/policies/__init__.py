"""Calling and checking a user's policy and critic, wherever the envs run."""
