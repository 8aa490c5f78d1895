"""Image sources, labels and run folders."""
