"""tilestream beside its peers, on the same data and cores."""
