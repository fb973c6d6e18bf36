"""Best of N: draws several answers, and chooses one. See docs/best-of-n.md."""

TEMPERATURE = 0.7  # where the caller names none
