"""Frozen values that the parts of the compiler hand to each other."""
