"""Run a grid of attacks and victims, beside the figures that a paper published."""
