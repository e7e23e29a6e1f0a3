"""The GPUs that ggml can use, of whichever backend."""

import ctypes
import os
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

from workers.errors import StartupError
from workers.llama.library import bind
from workers.plan import VISIBILITY_VARIABLES, Device
from workers.pool.hardware import nvidia_uuid

_GPU, _INTEGRATED_GPU = 1, 2


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("free", c_size_t),
        ("total", c_size_t),
        ("type", c_int),
        ("pci_address", c_char_p),
        ("capabilities", ctypes.c_bool * 32),
    )


_count = bind("ggml_backend_dev_count", c_size_t)
_get = bind("ggml_backend_dev_get", c_void_p, c_size_t)
_name = bind("ggml_backend_dev_name", c_char_p, c_void_p)
_type = bind("ggml_backend_dev_type", c_int, c_void_p)
_properties = bind("ggml_backend_dev_get_props", None, c_void_p, c_void_p)
_registry = bind("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
_registry_name = bind("ggml_backend_reg_name", c_char_p, c_void_p)


class _Present(NamedTuple):
    handle: int
    backend: str
    selector: str


def _present() -> Iterator[_Present]:
    """A selector is the same in a process that sees only some of the devices, where ggml's name is not."""
    backends: list[str] = []
    for handle in map(_get, range(_count())):
        if _type(handle) in (_GPU, _INTEGRATED_GPU):
            backend = _registry_name(_registry(handle)).decode()
            selector, index = _name(handle).decode(), backends.count(backend)
            if variable := VISIBILITY_VARIABLES.get(backend):
                entries = (os.environ.get(variable) or os.environ.get("CUDA_VISIBLE_DEVICES", "")).split(
                    ","
                )  # ROCm reads both
                selector = (entries[index].strip() if index < len(entries) else "") or str(index)
            backends.append(backend)
            yield _Present(handle, backend, selector)


def list_devices() -> list[Device]:
    """As in llama.cpp, a card that two backends reach counts once, and an integrated GPU only if there is no other."""
    devices: dict[str, Device] = {}
    for handle, backend, selector in _present():
        _properties(handle, ctypes.byref(found := _Properties()))
        name, address = found.name.decode(), (found.pci_address or b"").decode()
        uuid = selector if selector.startswith("MIG-") else nvidia_uuid(address)
        is_integrated = found.type == _INTEGRATED_GPU
        device = Device(
            uuid or name, found.description.decode(), backend, selector, found.free, found.total, is_integrated
        )
        if address not in devices or devices[address].backend == backend:  # MIG instances share an address
            devices[name if address in devices or not address else address] = device
    return [device for device in devices.values() if not device.is_integrated] or list(devices.values())


def handle_of(device: Device) -> int:
    for handle, backend, selector in _present():
        if (backend, selector) == (device.backend, device.selector):
            return handle
    raise StartupError(f"llama.cpp no longer finds the GPU {device.id}. Check its driver.")
