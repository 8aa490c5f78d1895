"""Prepared surrogates and the one attack loop."""
