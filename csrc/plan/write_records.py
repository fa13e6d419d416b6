"""Write records.h, the C++ declaration of the steps in torchaug_ext/core/steps.py."""

import runpy
from enum import IntEnum
from pathlib import Path

STEPS = Path(__file__).parents[2] / "torchaug_ext" / "core" / "steps.py"


def _camel(name: str) -> str:
    return name.title().replace("_", "")


def _enum(members: type[IntEnum]) -> list[str]:
    names = ", ".join(f"k{_camel(member.name)} = {member.value}" for member in members)
    return [f"enum class {members.__name__} {{ {names}, kCount }};"]


def write_records(folder: Path) -> None:
    """Write the header into `folder`."""
    steps = runpy.run_path(str(STEPS))
    lines = [f"// Generated from {STEPS.name}.", "#pragma once", "namespace torchaug {"]
    lines.append(f"inline constexpr int kHeaderLength = {steps['HEADER_LENGTH']};")
    lines.append(f"inline constexpr long long kMaxPixels = {steps['MAX_PIXELS']};")
    lines.append(f"inline constexpr int kStatusTextLength = {steps['STATUS_TEXT_LENGTH']};")
    for name in ("Op", "Filter", "PadMode", "Border", "DType", "ErrorCode"):
        lines += _enum(steps[name])

    layouts = []
    for op in steps["Op"]:
        fixed = [field for field in op.fields if not field.startswith("*")]
        members = "".join(f" double {field};" for field in fixed)
        lines.append(f"struct {_camel(op.name)}Step {{{members} }};")
        layouts.append(f'{{"{op.name.lower()}", {len(fixed)}, {str(fixed != list(op.fields)).lower()}}}')
    lines.append("struct Layout { const char* name; int fixed_count; bool has_list; };")
    lines.append(f"inline constexpr Layout kLayouts[] = {{{', '.join(layouts)}}};")
    lines.append("}")

    header, text = folder / "records.h", "\n".join(lines) + "\n"
    if not header.exists() or header.read_text() != text:  # touching it would rebuild everything
        folder.mkdir(parents=True, exist_ok=True)
        header.write_text(text)
