"""Writes a bundle, verifies it against PyTorch, and puts it in place."""
