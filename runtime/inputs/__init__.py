"""From what a caller gives to what a model takes: arrays, text, images and audio."""
