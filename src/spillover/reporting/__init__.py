"""Runs and audits as words, pages and tables."""
