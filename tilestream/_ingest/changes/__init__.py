"""Changing a store that exists: updates, new files, drops and copies."""
