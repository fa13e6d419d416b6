"""A Griffe extension that adapts the docstrings to Markdown pages."""

import re
from typing import Any

import griffe

from apidocs.catalog import list_exports


class LinkPublicNames(griffe.Extension):
    """Turns public names in backticks into links, and `Example:` into the section that renders as code."""

    def __init__(self) -> None:
        self._paths = {export.name: export.path for export in list_exports()}
        for export in list_exports():
            self._paths |= {f"{export.name}.{member}": f"{export.path}.{member}" for member in export.list_members()}

    def on_instance(self, *, obj: griffe.Object, **options: Any) -> None:
        """Rewrite the docstring of `obj`, which has just been loaded."""
        if obj.docstring is None:
            return
        package_name = f"{obj.path}.".split(".")[1]

        def create_link(match: re.Match[str]) -> str:
            # A name of the object's own package takes precedence, as `MixUp` does in `detection`.
            name = f"{package_name}.{match[1]}" if match[1] != obj.name else ""
            path = self._paths.get(name) or self._paths.get(match[1])
            return f"[{match[0]}][{path}]" if path else match[0]

        text, heading, example = obj.docstring.value.partition("\nExample:\n")
        obj.docstring.value = re.sub(r"`([\w.]+)`", create_link, text) + ("\nExamples:\n" if heading else "") + example
