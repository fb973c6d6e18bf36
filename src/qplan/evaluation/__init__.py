"""`qplan eval`: how often a bundle is right, and at what cost in energy. See docs/evaluating.md."""
