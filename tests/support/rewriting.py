"""Write a GGUF, or copy one with some fields or tensors changed."""

import gguf


def write_out(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rewrite(source, target, fields=None, tensors=None, **writer_options):
    """None leaves a field or a tensor out. A new field is a float, an integer or a string."""
    reader, fields, tensors = gguf.GGUFReader(source), fields or {}, tensors or {}
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents(), **writer_options)
    for name, field in reader.fields.items():
        value = fields[name] if name in fields else field.contents()
        if not name.startswith(("GGUF.", "general.architecture")) and value is not None:
            writer.add_key_value(name, value, *field.types)
    for name in fields.keys() - reader.fields.keys():
        writer.add_key_value(name, fields[name], gguf.GGUFValueType.get_type(fields[name]))
    for tensor in reader.tensors:
        if (data := tensors.get(tensor.name, tensor.data)) is not None:
            writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    write_out(writer)
    return target
