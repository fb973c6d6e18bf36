"""What changed between two plans, and whether a gate should let it through."""
