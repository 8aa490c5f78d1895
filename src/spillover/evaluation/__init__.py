"""Scoring victims."""
