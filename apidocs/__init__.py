"""Generates the API reference from the package's exports. `make docs` runs it through MkDocs."""
