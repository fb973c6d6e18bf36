"""Writes a bundle's stages, its runner and its manifest."""
