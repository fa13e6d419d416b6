"""Benchmarks of torchaug_ext against other libraries. Run `python -m benchmarks --help`."""
