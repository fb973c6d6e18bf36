"""From a model file to an annotated fx graph, and from a plan to stage graphs."""
