"""What new data means: settled by the first ingest, and applied to all later data."""
