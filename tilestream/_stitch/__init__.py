"""Whole images again, from what a model gives for a grid's windows."""
