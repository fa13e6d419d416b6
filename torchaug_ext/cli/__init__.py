"""The parts of `python -m torchaug_ext`."""
