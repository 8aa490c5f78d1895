"""Audit one classifier: checks, surrogates for its classes, a sweep of budgets, and a gate."""
