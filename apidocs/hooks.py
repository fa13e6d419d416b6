"""MkDocs hooks that add the reference's pages, figures and navigation to the site."""

import enum
import html
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from apidocs import catalog, figures
from apidocs.catalog import Export, Page

_DIRECTORY = "api"
_NAVIGATION_TITLE = "API reference"


def _group_exports() -> dict[Page, list[Export]]:
    groups: dict[Page, list[Export]] = {page: [] for page in catalog.PAGES}
    for export in catalog.list_exports():
        groups[export.find_page()].append(export)
    for page, exports in groups.items():
        exports.sort(key=lambda export: page.sources.index(export.find_source()))
    return {page: exports for page, exports in groups.items() if exports}


def _format_table(exports: Sequence[Export]) -> str:
    rows = (f"| [`{export.name}`][{export.path}] | {export.get_summary()} |" for export in exports)
    return "\n".join(["| Name | Summary |", "|---|---|", *rows])


def _format_index(groups: dict[Page, list[Export]]) -> str:
    sections = [Path(__file__).with_name("introduction.md").read_text()]
    sections += [f"## [{page.title}]({page.name}.md)\n\n{_format_table(exports)}" for page, exports in groups.items()]
    names = ", ".join(f"`{export.name}`" for export in catalog.list_torchvision_exports())
    sections.append(f"## From torchvision\n\nThese are torchvision's own objects: `functional`, {names}.")
    return "\n\n".join(sections)


def _format_entry(export: Export) -> str:
    members = export.list_members() or False
    options = {"heading": export.name, "toc_label": export.name, "members": members, "inherited_members": members}
    options["merge_init_into_class"] = export.is_called_by_users()
    lines = (f"      {key}: {value}" for key, value in options.items())
    return "\n".join([f"::: {export.path}", "    options:", *lines])


def _generate_page(page: Page, exports: Sequence[Export]) -> Iterator[tuple[str, str | bytes]]:
    """Yield the file name and the contents of each of the page's figures, and then of the page."""
    blocks = [f"# {page.title}"]
    for export in exports:
        blocks.append(_format_entry(export))
        if isinstance(export.definition, enum.EnumType):
            blocks.append("**Members:** " + ", ".join(f"`{name}`" for name in export.definition.__members__))
        if figure := figures.has_figure(export) and figures.render_figure(export):
            file_name, contents = f"figures/{export.name}.png", io.BytesIO()
            figure.image.save(contents, "PNG", compress_level=3)
            yield file_name, contents.getvalue()
            blocks.append(
                f'<figure class="transform-figure" markdown="span">\n'
                f"![The input and the results of {export.name}]({file_name})\n"
                f"<figcaption><code>{html.escape(figure.code)}</code></figcaption>\n</figure>"
            )
    yield f"{page.name}.md", "\n\n".join(blocks)


def on_config(config: MkDocsConfig) -> None:
    """Append the reference to the navigation."""
    entries = [{page.title: f"{_DIRECTORY}/{page.name}.md"} for page in _group_exports()]
    config.nav = [*(config.nav or ()), {_NAVIGATION_TITLE: [{"Overview": f"{_DIRECTORY}/index.md"}, *entries]}]


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the generated files."""
    groups = _group_exports()
    contents: dict[str, str | bytes] = {
        "index.md": _format_index(groups),
        "style.css": Path(__file__).with_name("style.css").read_text(),
    }
    for page, exports in groups.items():
        contents.update(_generate_page(page, exports))
    for file_name, content in contents.items():
        files.append(File.generated(config, f"{_DIRECTORY}/{file_name}", content=content))
