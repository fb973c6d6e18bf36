"""What the machine can tell of itself: temperatures, energy, clocks and load."""
