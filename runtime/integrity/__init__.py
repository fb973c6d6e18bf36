"""Keeps a bundle in use the one that was verified: whatever happens to its folder, and wherever it runs."""
