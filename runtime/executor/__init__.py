"""Runs any phase of a plan, stage by stage, behind one set of calls for the whole model."""
