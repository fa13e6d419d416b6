"""Makes the module names that 0.2.0's pickles contain resolve to the modules that now define their classes."""

import importlib
import sys
import types

_MOVED_MODULES = {
    "backends.files": "_sample.files",
    "core.distributions": "distributions",
    "core.kinds": "_sample.flow_tensors",
    "core.steps": "_ir.ops",
    "core.values": "values",
    "detection.labelling": "detection.labeling",
    "engine.draw": "_trace.draw",
}
_MOVED_CLASSES = {"ElasticTransform": ("transforms.unfused", "transforms.distortions")}


def register_aliases() -> None:
    """Add the former names to `sys.modules`, where `pickle` looks them up."""
    for former_name, name in _MOVED_MODULES.items():
        package_name = f"torchaug_ext.{former_name.partition('.')[0]}"
        sys.modules.setdefault(package_name, types.ModuleType(package_name))
        sys.modules[f"torchaug_ext.{former_name}"] = importlib.import_module(f"torchaug_ext.{name}")
    for class_name, names in _MOVED_CLASSES.items():
        former_module, module = (importlib.import_module(f"torchaug_ext.{name}") for name in names)
        setattr(former_module, class_name, getattr(module, class_name))
