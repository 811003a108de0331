"""Pictures and HTML for notebooks, made with Pillow and NumPy alone."""
