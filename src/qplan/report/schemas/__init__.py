"""JSON Schemas, made from the types that the readers check against. The files here are their output."""

NAMES = ("target", "manifest")
