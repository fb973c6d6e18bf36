"""Stages on other hosts: the workers, the runner's side of the links, and shipping a bundle's parts."""
