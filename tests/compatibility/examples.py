"""The Python examples of the manual."""

import re

import torchaug_ext as T


def extract_examples(checkout):
    """The Python code blocks of each page of the manual that has any, by the page's file name."""
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    examples = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in pages}
    return {name: blocks for name, blocks in examples.items() if blocks}


def run_examples(examples):
    """Run the code blocks of one page in order, in one namespace."""
    namespace = {"__name__": __name__}
    for example in examples:
        exec(example, namespace)
    assert namespace["T"] is T
