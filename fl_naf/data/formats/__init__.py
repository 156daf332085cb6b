"""Bytes to records. Every reader is a generator of `Record`s and `Note`s."""
