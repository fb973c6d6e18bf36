"""How a vision-language model is read, traced and costed. `tasks.vision_lm` puts these to use."""
