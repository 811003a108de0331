"""What `on=` aims crops and grids at."""
