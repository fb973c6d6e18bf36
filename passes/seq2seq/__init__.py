"""How an encoder-decoder is traced and costed. `tasks.seq2seq` puts these to use."""
