"""Host-to-device copies that neither wait for the GPU nor read their source after they return."""

import weakref

import torch
from torch import Tensor

_MAX_SNAPSHOT_BYTES = 1 << 16

# The bytes with which small device storages were uploaded, so that labels can be validated without a read back.
_snapshots: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = weakref.WeakKeyDictionary()


def move_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. The caller may overwrite a CPU `tensor` as soon as this returns."""
    if tensor.device == device:  # `to` takes much longer to find that out
        return tensor
    if device.type != "cuda" or not tensor.is_cpu or tensor.layout is not torch.strided:
        return tensor.to(device)
    # CUDA may synchronize to copy pageable memory, and reads pinned memory later. A private pinned copy avoids both.
    source = tensor.as_subclass(Tensor)
    staging = torch.empty_like(source, device="cpu", pin_memory=True).copy_(source)
    moved = staging.to(device, non_blocking=True)
    if staging.nbytes <= _MAX_SNAPSHOT_BYTES and not staging.is_floating_point():
        _snapshots[moved.untyped_storage()] = staging.clone().untyped_storage()
    if type(tensor) is not Tensor:
        moved = moved.as_subclass(type(tensor))
        vars(moved).update(vars(tensor))
    return moved


def get_upload_snapshot(tensor: Tensor) -> Tensor | None:
    """Return the values with which `move_tensor` uploaded a small integer tensor, or None if it did not.

    Later in-place edits on the device are not reflected.
    """
    snapshot = _snapshots.get(tensor.untyped_storage())
    if snapshot is None:
        return None
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(snapshot, tensor.storage_offset(), tensor.shape, tensor.stride())
