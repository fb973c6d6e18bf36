"""A multi-token prediction (MTP) head, as a draft: a decoder of one block, which also takes hidden states."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from qplan.data.inputs import Input
from qplan.errors import QplanError
from qplan.passes import decoder
from qplan.passes.eager import Arrays
from qplan.passes.inputs.samples import Samples
from qplan.passes.lazy import dense
from qplan.passes.ops import aten
from qplan.passes.program import Program, is_call
from qplan.passes.quiet import quiet
from qplan.passes.tasks.base import Task, Traceable
from qplan.passes.tasks.causal_lm import CausalLM
from qplan.runtime.format.token_inputs import HIDDEN, text_input


@dataclass(frozen=True, kw_only=True)
class MtpHead(CausalLM):
    """A case may have hidden states beside its `ids`."""

    main: Any  # the decoder's module

    @classmethod
    def of(cls, main: CausalLM, head: Any) -> Self:
        """`head` is transformers' `MtpModel`."""

        def outputs(given: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
            ids = given["ids"]
            positions = torch.arange(ids.shape[1]).expand(ids.shape)
            wave = text_input(HIDDEN, positions.numpy(), (*ids.shape, head.config.hidden_size))
            return _step(head, ids, positions, given.get(HIDDEN, torch.from_numpy(wave))[:, : ids.shape[1]])

        head.config._attn_implementation = "eager"
        shared = {each.name: getattr(main, each.name) for each in fields(CausalLM)}
        own = {"place": f"{main.place} (its MTP head)", "module": head, "eager": outputs, "notes": ()}
        return cls(**shared | own, main=main.module)

    @contextmanager
    def traceable(self, max_context: int) -> Iterator[Traceable]:
        inputs = decoder.inputs_of(max_context)
        inputs += (Input(HIDDEN, "float32", (*inputs[0].shape, self.module.config.hidden_size)),)
        with decoder.stateless(self.module, max_context):
            yield Traceable(_Stateless(self.module), inputs, ("logits",), decoder.PREFIX, max_context)

    def samples(self, program: Program, file: Path | None, seed: int) -> Samples:
        """It is calibrated on the hidden states that it will meet."""
        found = super().samples(program, file, seed)
        calibration, probes = ([*map(self._paired, part)] for part in (found.calibration, found.probes))
        return replace(found, calibration=calibration, probes=probes)

    def _paired(self, case: Arrays) -> Arrays:
        with quiet(), torch.no_grad():
            found = self.main.get_decoder()(input_ids=torch.tensor(case["ids"][:, :-1]), use_cache=False)
        return {"ids": case["ids"][:, 1:].copy(), HIDDEN: dense(found.last_hidden_state).numpy()}


class _Stateless(torch.nn.Module):
    def __init__(self, head: Any) -> None:
        super().__init__()
        self.decoder = head

    def forward(self, ids: Tensor, positions: Tensor, rows: Tensor, mtp_hidden: Tensor) -> Tensor:
        return _step(self.decoder, ids, positions, mtp_hidden)[0]


def _step(head: Any, ids: Tensor, positions: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    # Positions for rope alone, since transformers would look for packed sequences in those of the text.
    rope = positions[None].expand(3, -1, -1) if hasattr(head.rotary_emb, "mrope_section") else positions
    hidden = head.forward_layer(0, hidden, rope, None, input_ids=ids)
    return head._project_to_logits(hidden), hidden


def returning_hidden(model: Task) -> Task:
    """The decoder with a second answer: what its last linear layer read."""

    def outputs(given: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        read: list[Tensor] = []
        with model.module.lm_head.register_forward_pre_hook(lambda _, operands: read.append(operands[0])):
            return model.eager(given), read[-1]

    return replace(model, eager=outputs)


def with_hidden_output(program: Program, place: str) -> Program:
    """A decoder's program with that second output, for every token."""
    (picked,) = program.placeholder("rows").users
    if not any(is_call(user, aten.linear.default) for user in picked.users):
        raise QplanError(f"{place}: no linear layer makes its logits from hidden states; drop --draft mtp")
    program.graph.output_node().args = ((*program.outputs, picked.all_input_nodes[0]),)
    return replace(program, output_names=(*program.output_names, HIDDEN))
