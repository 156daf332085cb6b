"""`fl-naf audit`."""
