"""Fixtures recorded from earlier releases, and the code that records and replays them."""
