"""What data means, wherever it is stored: boxes, layouts, orientations, channels and valid pixels."""
