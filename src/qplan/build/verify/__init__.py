"""Runs a bundle as a device would, and compares it with PyTorch."""
