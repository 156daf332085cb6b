"""`fl-naf sweep`: one setting at several values, by default on stand-ins for protected units."""
