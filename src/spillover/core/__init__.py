"""The attack value, the protocols of its parts, and the vocabulary that they share."""
