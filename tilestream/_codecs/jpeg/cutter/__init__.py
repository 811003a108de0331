"""The kernel that turns a JPEG's scans into coefficients and back. `call` runs it, and `entries` is where it starts.

It has no twin, so its callers wait for it. Its input is untrusted: every index that depends on a file's bytes is masked
or compared where it is used.
"""
