"""From logits to sequences: sampling, continuous batching, prefix caching and speculative decoding."""
