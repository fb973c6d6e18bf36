"""From logits to answers: choosing tokens, their text, and batches of answers that share passes."""
