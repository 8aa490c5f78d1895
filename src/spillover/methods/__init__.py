"""Named recipes and the spec parser."""
