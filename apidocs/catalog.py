"""Lists the public API: every exported class and function, with its documented members and its page."""

import enum
import functools
import importlib
import inspect
from typing import Any, NamedTuple

from torchaug_ext.transforms.extension_points import is_builtin

PACKAGE = "torchaug_ext"
# An object that several of these export is listed under the first.
_PUBLIC_MODULES = (
    *("", ".auto", ".coco", ".config", ".detection", ".distributions", ".flow"),
    *(".loading", ".presets", ".previews", ".stereo", ".torchvision_compat", ".values"),
)


class Page(NamedTuple):
    """A page of the reference, and the packages, modules or single names whose definitions it lists."""

    name: str
    title: str
    sources: tuple[str, ...]


def _in_transforms(*module_names: str) -> tuple[str, ...]:
    return tuple(f"transforms.{name}" for name in module_names)


# The longest matching source decides, so a new module of `transforms` is listed on the page "other".
PAGES = (
    Page("containers", "Containers", _in_transforms("containers", "views")),
    Page("geometry", "Crops and resizes", _in_transforms("geometry", "scales", "views.FiveCrop", "views.TenCrop")),
    Page("warps", "Warps", _in_transforms("warps", "symmetries", "distortions")),
    Page("color", "Color and tone", _in_transforms("color", "tone")),
    Page("filters", "Filters and erasing", _in_transforms("filters", "erasing", "unfused.JPEG")),
    Page("auto", "Automatic augmentation", ("auto",)),
    Page("mixing", "MixUp and CutMix", _in_transforms("mixing")),
    Page("conversion", "Conversion", _in_transforms("conversion")),
    Page("other", "Other transforms", ("transforms",)),
    Page("boxes", "Bounding boxes", _in_transforms("boxes")),
    Page("detection", "Detection", ("detection", "coco")),
    Page("flow", "Optical flow and stereo", ("flow", "stereo", "_sample.flow_tensors")),
    Page("presets", "Presets", ("presets",)),
    Page("distributions", "Distributions and Arg", ("distributions",)),
    Page("loading", "Loading", ("loading", "_sample")),
    Page("utilities", "Utilities", ("",)),
    Page("extending", "Transform, Draw and Plan", ("transforms.base", "_trace", "_runtime", "_ir")),
    Page("values", "Arithmetic for draw", ("values",)),
)

# The members that users call or override. The others of these classes serve the runtime.
_MEMBERS = {
    "Augmentation": ("replace", "parameter"),
    "AutoAugment": ("compiled",),
    "EncodedImage": ("name", "size", "decode", "open_with_pillow"),
    "PadToMultiple": ("unpad",),
    "Plan": ("invert", "steps"),
    "Style": ("warp", "shift"),
    "Transform": ("forward", "plan", "draw"),
}
# Every method and property of these classes is listed, except these, which serve the runtime.
_EXCLUDED_MEMBERS = {
    "Draw": ("defer_seed", "release", "require_unconditional", "select", "skip_position", "split_off"),
    "Loader": (),
}


class Export(NamedTuple):
    """A public class or function. `path` is its dotted import path, such as "torchaug_ext.flow.Compose"."""

    path: str
    definition: Any

    @property
    def name(self) -> str:
        """The path within the package."""
        return self.path.removeprefix(f"{PACKAGE}.")

    def get_summary(self) -> str:
        """Return the first line of the docstring."""
        return (self.definition.__doc__ or "").strip().partition("\n")[0]

    def is_called_by_users(self) -> bool:
        """Return False for a class whose instances only the package creates."""
        if not inspect.isclass(self.definition):
            return True
        return self.name not in ("Draw", "Plan") and not issubclass(self.definition, enum.Enum | Exception)

    def find_page(self) -> Page:
        """Return the page that lists it."""
        return next(page for page in PAGES if self.find_source() in page.sources)

    def find_source(self) -> str:
        """Return the longest of the pages' sources that contains the definition."""
        location = f"{self.definition.__module__}.{self.definition.__name__}.".removeprefix(PACKAGE)
        sources = (source for page in PAGES for source in page.sources if location.startswith(f".{source}."))
        return max(sources, key=len, default="")

    def list_members(self) -> list[str]:
        """Return the names of the documented methods and properties, those of base classes first."""
        class_name = self.definition.__name__
        if class_name not in _EXCLUDED_MEMBERS:
            return list(_MEMBERS.get(class_name, ()))
        names = (
            name
            for owner in filter(is_builtin, reversed(self.definition.__mro__))
            for name, member in vars(owner).items()
            if inspect.isfunction(member) or isinstance(member, property)
        )
        return [name for name in dict.fromkeys(names) if name[0] != "_" and name not in _EXCLUDED_MEMBERS[class_name]]


@functools.cache
def _list_all_exports() -> list[Export]:
    exports: dict[object, Export] = {}
    for suffix in _PUBLIC_MODULES:
        module = importlib.import_module(PACKAGE + suffix)
        for name in module.__all__:
            if callable(definition := getattr(module, name)):
                exports.setdefault(definition, Export(f"{module.__name__}.{name}", definition))
    return sorted(exports.values(), key=lambda export: (export.name.rpartition(".")[0], export.name.lower()))


def list_exports() -> list[Export]:
    """Return the public classes and functions that this package defines, sorted by module and name."""
    return [export for export in _list_all_exports() if is_builtin(export.definition)]


def list_torchvision_exports() -> list[Export]:
    """Return the classes and functions of torchvision that this package exports unchanged."""
    return [export for export in _list_all_exports() if not is_builtin(export.definition)]
