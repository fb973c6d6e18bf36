"""What the passes add for an encoder-decoder.

It is one program, `f(ids, positions, rows, source)`. Whatever does not depend on the decoder's tokens is the
encoder, and runs once for a request. That takes in the keys and values of cross-attention, so they are
ordinary tensors of a cut, which the decoder's stages keep for each sequence.
"""
