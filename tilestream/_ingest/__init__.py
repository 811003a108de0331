"""Writing: from a source to shards, a table and a commit."""
