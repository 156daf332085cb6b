"""Which units exist, and where they live."""
