"""Reading: samples, fields, views and the pixels of windows."""
