"""Every use of another library's private names, each wrapped in a small function.

A library may drop such a name in any release. Each has a test in tests/test_private_names.py that
fails when it goes. Libraries are imported inside the functions, so any layer can import this one.
"""

from typing import IO, Any


def openpyxl_sheet_parser(source: IO[bytes], shared_strings: list[str], workbook: Any) -> Any:
    """Return openpyxl's streaming parser for the XML of one sheet of `workbook`.

    Its cells hold the stored values of formulas, and have an extra key, "is_formula". The public
    readers give either the formula or its value, and the streaming one omits merged ranges.
    """
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> dict[str, Any]:
            is_formula = element.find(FORMULA_TAG) is not None
            return super().parse_cell(element) | {"is_formula": is_formula}

    return Parser(
        source,
        shared_strings,
        data_only=True,
        epoch=workbook.epoch,
        date_formats=workbook._date_formats,
        timedelta_formats=workbook._timedelta_formats,
    )


def openpyxl_number_formats(workbook: Any) -> list[str]:
    """Return the number format, such as "0.00", of each cell style of `workbook`, by style id.

    A custom format that the file lacks gives "".
    """
    from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE

    custom = dict(enumerate(workbook._number_formats, BUILTIN_FORMATS_MAX_SIZE))
    formats = BUILTIN_FORMATS | custom
    ids = [style.numFmtId for style in workbook._cell_styles]
    return [formats.get(n, "General" if n < BUILTIN_FORMATS_MAX_SIZE else "") for n in ids]


def submodule(parent: Any, name: str) -> Any:
    """Return the torch module that is registered in `parent` under this name, or None.

    `getattr` would also find the members of the module that a bridge's component wraps, and
    `named_children` leaves out a module that is registered under a second name.
    """
    return parent._modules.get(name)


def forward_hooks(module: Any) -> dict[int, Any]:
    """Return the dict in which a torch module keeps its forward hooks. It is not a copy."""
    return module._forward_hooks


def set_forward_hooks(module: Any, hooks: dict[int, Any]) -> None:
    """Replace the dict in which a torch module keeps its forward hooks."""
    module._forward_hooks = hooks


def all_forward_hooks(module: Any) -> list[Any]:
    """Return the hooks that run before and after a torch module's `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def persistent_buffers(module: Any) -> list[Any]:
    """Return a torch module's own buffers that are saved with its weights, sorted by name."""
    names = set(module._buffers) - module._non_persistent_buffers_set
    return [module._buffers[name] for name in sorted(names)]


def onednn_pack(ops: Any, weight: Any) -> Any:
    """Return a copy of a linear layer's weight in the layout that oneDNN multiplies fastest.

    `ops` is `torch.ops`. It is passed in, since code that works without torch imports this file.
    """
    return ops.mkldnn._reorder_linear_weight(weight.detach(), 256)


def onednn_linear(ops: Any, weight: Any, bias: Any, rows: Any) -> Any:
    """Apply a linear layer with oneDNN's CPU kernel in `torch.ops`. The weight may be packed."""
    return ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def has_native_bfloat16(cpu: Any) -> bool:
    """Return whether this CPU has instructions for bfloat16 products. `cpu` is `torch.cpu`."""
    return cpu._is_avx512_bf16_supported()


def has_accelerate_hook(module: Any) -> bool:
    """Return whether accelerate places this module's weights or inputs when it runs."""
    return hasattr(module, "_hf_hook")


def has_processed_weights(bridge: Any) -> bool:
    """Return whether a TransformerBridge has folded its norms and centred its weights."""
    return bridge._weights_processed


def set_wrapped_module(component: Any, module: Any) -> None:
    """Replace the module that a component of a TransformerBridge wraps, and change nothing else.

    The public `set_original_component` also sets the component up again.
    """
    component._modules["_original_component"] = module


def unwrapped_name(name: str) -> str:
    """Return the name that a weight of a TransformerBridge had in its Hugging Face model."""
    return name.replace("._original_component", "")


def grouped_key_value_weights(attention: Any) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """Return (W_K, b_K) and (W_V, b_V) of a HookedTransformer's grouped-query attention.

    They have one entry for each key-value head. The public ones repeat it for every query head.
    """
    return (attention._W_K, attention._b_K), (attention._W_V, attention._b_V)
