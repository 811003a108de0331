"""The one way from windows to pixels: `plan`, then `fetch`, then `read_into`. It has no threads and no torch."""
