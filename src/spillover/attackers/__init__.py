"""Attackers that use the victim itself: its answers, or its weights."""
