"""What a compile measures: a trial of each engine for `backend: auto`, the choice, and the lock file."""
