"""Keeps the work of builds: traces, quantised weights, stages and whole bundles. See docs/compiling.md."""
