"""What a bundle stores, as the compiler writes it and the runner reads it."""
