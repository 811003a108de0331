import os

FUZZ_ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1500))
"""How long the seeded fuzz and property tests run. Each takes its own share of this."""
