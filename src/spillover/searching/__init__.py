"""Backward path search."""
