"""What the runner adds for an encoder-decoder, whose prompt is a source: text, sound or an array.

The encoder's stages read it once. The decoder's keep their results with the slot, and the answer then grows
from a few opening tokens as any other does.
"""
