"""How much memory a context and its model take on each device, by llama.cpp's own count."""

import ctypes
from collections.abc import Iterator
from ctypes import c_size_t, c_void_p

from workers.llama.context import Context
from workers.llama.devices import handle_of
from workers.llama.library import bind
from workers.plan import HOST, Usage

# The count has no C interface. It is a std::map from buffer types to sizes, laid out here as libstdc++ does.


class _Map(ctypes.Structure):
    _fields_ = (
        ("comparison", c_void_p),
        ("colour", c_void_p),
        ("root", c_void_p),
        ("ends", c_void_p * 2),
        ("size", c_size_t),
    )


class _Node(ctypes.Structure):
    _fields_ = (
        ("colour", c_void_p),
        ("parent", c_void_p),
        ("children", c_void_p * 2),
        ("buffer_type", c_void_p),
        ("sizes", c_size_t * 3),
    )


_breakdown = bind("_Z26llama_get_memory_breakdownPK13llama_context", _Map, c_void_p)
_is_host = bind("ggml_backend_buft_is_host", ctypes.c_bool, c_void_p)
_device = bind("ggml_backend_buft_get_device", c_void_p, c_void_p)


def _nodes(address: int | None) -> Iterator[_Node]:
    if address:
        yield (node := _Node.from_address(address))
        for child in node.children:
            yield from _nodes(child)


def usage_of(context: Context) -> dict[str, Usage]:
    model, shape = context.model, context.shape
    ids = {handle_of(device): device.id for device in model.offload.devices}
    output_width = model.vocabulary_size if model.pooling == "none" else model.pooled_width
    usage = {**dict.fromkeys(ids.values(), Usage()), HOST: Usage(buffers=4 * shape.outputs * output_width)}
    for node in _nodes(_breakdown(context.handle).root):
        place = HOST if _is_host(node.buffer_type) else ids.get(_device(node.buffer_type), HOST)
        usage[place] = Usage(*map(sum, zip(usage[place], node.sizes, strict=True)))
    return usage
