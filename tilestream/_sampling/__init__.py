"""Pure functions of seed and position: the order of an epoch, and crop boxes."""
