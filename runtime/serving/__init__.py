"""`run.py serve`: OpenAI's API for a decoder, and the Open Inference Protocol for any other network."""
