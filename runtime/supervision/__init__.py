"""Keeps a bundle answering: it changes plan when a device fails or heats up, and paces the work."""
