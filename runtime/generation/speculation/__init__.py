"""Speculative decoding: the sources of drafts, their pacing, and the loop that checks them."""
