"""Every use of a private API of torch, torchvision and Pillow."""

import contextlib
import ctypes
import functools
import multiprocessing.context
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageFile
import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch._utils import ExceptionWrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data._utils.pin_memory import pin_memory
from torchvision import tv_tensors
from torchvision.transforms import _presets as torchvision_presets
from torchvision.transforms import v2
from torchvision.transforms.v2.functional._utils import _KERNEL_REGISTRY, _register_kernel_internal

__all__ = [
    "ExceptionWrapper",
    "OpOverload",
    "TorchDispatchMode",
    "pin_memory",
    "torchvision_presets",
    "tree_leaves",
]

# The tensors with which torch.export and torch.compile trace. They have no data.
TRACING_TENSOR_TYPES = (FakeTensor, FunctionalTensor)

is_func_transform_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


def skip_compilation[FunctionT: Callable[..., object]](function: FunctionT) -> FunctionT:
    """Act as `torch.compiler.disable` without its wrapper, which adds 5% to a call on a small image."""
    try:
        from torch._dynamo.eval_frame import set_code_exec_strategy
        from torch._dynamo.types import FrameAction, FrameExecStrategy
    except ImportError:
        return torch.compiler.disable(function)
    vars(function)["_torchdynamo_disable"] = True  # a traced caller ends its graph here
    # Neither its own frame nor those that it calls are compiled.
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def view_as_plain_tensor(tensor: Tensor) -> Tensor:
    """Act as `tensor.as_subclass(Tensor)`, which Dynamo cannot trace."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.view_as(tensor)


def break_graph(message: str) -> None:
    """End the graph that Dynamo is tracing. With `fullgraph=True`, the error shows `message`."""
    torch._dynamo.graph_break(msg=message)


@contextlib.contextmanager
def enter_dispatch_mode(mode: TorchDispatchMode) -> Iterator[None]:
    """Act as `with mode`, which also sets process-wide flags that interleaved threads would leave set."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


@functools.cache
def find_generator_overload(operator: OpOverload) -> tuple[OpOverload, int] | None:
    """Return the overload of a random operator that also takes a generator, and that argument's index."""

    def get_signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments]

    expected = [argument for argument in get_signature(operator) if argument[0] != "generator"]
    packet = operator.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        signature = get_signature(overload)
        index = next((index for index, (name, _) in enumerate(signature) if name == "generator"), None)
        if index is not None and signature[:index] + signature[index + 1 :] == expected:
            return overload, index
    return None


def allocate_shared_bytes(count: int) -> Tensor:
    """Return `count` uninitialized bytes that other processes can map."""
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(torch.UntypedStorage._new_shared(count, device="cpu"))


def get_storage_id(tensor: Tensor) -> int:
    """Return a number that identifies the tensor's storage for as long as that lives, also on the meta device."""
    return tensor.untyped_storage()._cdata


def get_worker_processes(loader_iterator: Any) -> list[multiprocessing.Process]:
    """Return the processes of a DataLoader's iterator."""
    return list(loader_iterator._workers)


def get_worker_queues(loader_iterator: Any) -> list[Any]:
    """Return the queues between a DataLoader's iterator and its processes."""
    return [*loader_iterator._index_queues, loader_iterator._worker_result_queue]


def shut_down_workers(loader_iterator: Any) -> None:
    """Stop the processes of a DataLoader's iterator, and wait for them."""
    loader_iterator._shutdown_workers()


def is_starting_process() -> bool:
    """Return whether this thread is pickling the arguments of a new process, which can inherit file descriptors."""
    return multiprocessing.context.get_spawning_popen() is not None


def register_before_thread_join(function: Callable[[], object]) -> None:
    """Call `function` at exit, before the interpreter waits for threads. `atexit` would call it afterwards."""
    threading._register_atexit(function)  # type: ignore[attr-defined]


def disable_intra_op_threads() -> None:
    """Make torch's operators run serially on this thread. `torch.set_num_threads` would affect other threads too."""
    torch.get_num_threads()  # torch initializes each thread's setting on first use
    if set_thread_count := getattr(ctypes.CDLL(None), "omp_set_num_threads", None):
        set_thread_count(1)


def get_forward_hooks(module: nn.Module) -> list[dict[int, Callable[..., object]]]:
    """Return those of the module's tables of hooks before and after `forward` that are not empty."""
    return [hooks for hooks in (module._forward_hooks, module._forward_pre_hooks) if hooks]


class ListedChildren(nn.Module):
    """A module whose children are the modules in its list `transforms`."""

    # nn.Module reads this for .to(), .train() and state_dict(), so it has to follow the list.
    @property
    def _modules(self) -> dict[str, nn.Module | None]:
        children = self.__dict__.setdefault("_modules", {})
        for name in [name for name in children if name.isdigit()]:
            del children[name]
        listed = enumerate(self.__dict__.get("transforms", ()))
        children.update({str(index): module for index, module in listed if isinstance(module, nn.Module)})
        return children

    @_modules.setter
    def _modules(self, modules: dict[str, nn.Module | None]) -> None:
        self.__dict__["_modules"] = modules

    def __getstate__(self) -> dict[str, Any]:
        # Updated here, or the pickle, which caches hash, would depend on whether it had been read.
        return super().__getstate__() | {"_modules": self._modules}


def has_edited_policy(transform: v2.AutoAugment) -> bool:
    """Return whether a torchvision AutoAugment holds another table than the one that its `policy` names."""
    state = vars(transform)
    return bool(state.get("policies", state.get("_policies")) != transform._get_policies(transform.policy))


def get_labels_getter(mixing: v2.MixUp | v2.CutMix) -> Callable[[object], object] | str:
    """Return the `labels_getter` argument of a torchvision MixUp or CutMix."""
    return "default" if mixing._labels_getter is v2.MixUp()._labels_getter else mixing._labels_getter


def get_registered_functionals(tensor_class: type) -> set[str]:
    """Return the names of torchvision's functionals that have a kernel for exactly this class."""
    return {functional.__name__ for functional, kernels in _KERNEL_REGISTRY.items() if tensor_class in kernels}


def register_size_query[ImageT](image_class: type[ImageT], get_size: Callable[[ImageT], list[int]]) -> None:
    """Make `v2.functional.get_size` accept `image_class`. The public registration takes only tensor classes."""
    _register_kernel_internal(v2.functional.get_size, image_class, tv_tensor_wrapper=False)(get_size)


def create_tv_tensor[TensorT: tv_tensors.TVTensor](
    tensor_class: type[TensorT], data: object, **options: object
) -> TensorT:
    """Return `data` as an instance of a TVTensor subclass."""
    return tensor_class._to_tensor(data, **options).as_subclass(tensor_class)


def format_tv_tensor(tensor: tv_tensors.TVTensor) -> str:
    """Return the repr that torchvision's own TVTensors have."""
    return str(tensor._make_repr())


class _ArrowArray(ctypes.Structure):
    """The leading fields of the struct of that name in Arrow's C data interface."""


_ArrowArray._fields_ = [
    *((name, ctypes.c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(_ArrowArray))),
]
_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_ArrowArray), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export_pil_memory(image: PIL.Image.Image) -> tuple[object, int]:
    """Return an owner of the image's pixels and their address. Raises ValueError if they span several blocks."""
    capsule = image.im.__arrow_c_array__()
    exported = _open_capsule(capsule, b"arrow_array").contents
    return capsule, (exported.children[0].contents if exported.n_children else exported).buffers[1]


def _wrap_as_core_image(pixels: np.ndarray) -> Any:
    mode = "L" if pixels.shape[2] == 1 else "RGBX"
    return PIL.Image.frombuffer(mode, pixels.shape[1::-1], pixels, "raw", mode, 0, 1).im


def copy_from_pil(image: PIL.Image.Image, top: int, pixels: np.ndarray) -> None:
    """Fill a dense HWC array, of 1 or 4 bytes for each pixel, with the image's rows from `top`."""
    _wrap_as_core_image(pixels).paste(image.im, (0, -top, image.width, image.height - top))


def copy_to_pil(pixels: np.ndarray, image: PIL.Image.Image) -> None:
    """Fill `image` from a dense HWC array of 1 or 4 bytes for each pixel."""
    image.im.paste(_wrap_as_core_image(pixels), (0, 0, *image.size))


def get_pil_decoder_arguments(image: PIL.ImageFile.ImageFile) -> tuple[Any, ...]:
    """Return the decoder's arguments for an image that is not loaded yet. The first is usually the raw mode."""
    arguments = image.tile[0].args
    return arguments if isinstance(arguments, tuple) else (arguments,)


def set_pil_raw_mode(image: PIL.ImageFile.ImageFile, raw_mode: str) -> None:
    """Replace the layout from which an image that is not loaded yet will be unpacked."""
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
