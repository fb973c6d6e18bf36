"""Runs a plan's stages in order, behind one set of calls for the whole model."""
