"""Audit a DP training from outside."""
