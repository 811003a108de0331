"""From one opened image to its tiles, in a job's shards."""
