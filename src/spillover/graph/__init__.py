"""Capture a model as a graph, find its sites, rewrite it and make it fast."""
