"""Makes a library's bytes repeat. TVM computes a dynamic shape's sizes in the order of their addresses."""

from typing import Any

import tvm
from tvm import tirx


def order_sizes() -> Any:
    """After `VMShapeLower`. Each size is made of the axes alone, so any order gives the same values."""

    def order_all(module: Any, _: Any) -> Any:
        for name, function in list(module.functions_items()):
            if name.name_hint.startswith("shape_func") and isinstance(function.body, tirx.SeqStmt):
                stores = sorted(function.body.seq, key=lambda store: store.indices[0].value)
                module[name] = function.with_body(tirx.SeqStmt(stores))
        return module

    return tvm.transform.module_pass(order_all, opt_level=0, name="OrderSizes")
