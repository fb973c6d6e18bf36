"""Gives Relax's top-k, which is how every sort arrives, a kernel inside the library."""

from functools import partial
from typing import Any

import tvm
from tvm import relax

from qplan.backends.tvm.function import static_type
from qplan.backends.tvm.isa import Isa
from qplan.backends.tvm.kernels.builder import Kernel
from qplan.backends.tvm.kernels.top_k import top_k

_TOP_K = tvm.ir.Op.get("relax.topk")


@relax.expr_functor.mutator
class _OwnTopK(relax.PyExprMutator):
    def __init__(self, module: Any, isa: Isa) -> None:
        super().__init__(module)
        self._isa = isa

    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        if not call.op.same_as(_TOP_K) or call.attrs.ret_type != "both":
            return call
        (x,), results = call.args, list(call.ty.fields)
        axis, largest = int(call.attrs.axis) % x.ty.ndim, bool(call.attrs.largest)
        types = [static_type(each) for each in (x.ty, *results)]
        kernel = Kernel.build(self._isa, types, partial(top_k, axis=axis, largest=largest))
        return relax.call_tir(self.builder_.add_func(kernel, "top_k"), [x], results)


def own_top_k(isa: Isa) -> Any:
    """A pass, and not a rule, since the CPU twin of a GPU's stage is built from the GPU's module."""

    def replace(module: Any, _: Any) -> Any:
        mutator = _OwnTopK(module, isa)
        mutator.builder_.update_func(module.get_global_var("main"), mutator.visit_expr(module["main"]))
        return mutator.builder_.get()

    return tvm.transform.module_pass(replace, opt_level=0, name="OwnTopK")
