"""`qplan screen`: plans many models, and weighs their predicted cost against their quality."""
