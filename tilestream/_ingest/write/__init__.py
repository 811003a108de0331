"""From records to a commit: jobs write shards, and the driver writes the table."""
