"""Defences, which stand in front of any victim."""
