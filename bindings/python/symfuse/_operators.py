"""Registering operators, calling them, and keeping them in order under `torch.compile`.

Every rank must make every call, in the same order. A compiler drops a call whose result is unused and moves the others
as it likes, unless they have an ordered effect. PyTorch allows none on an operator that writes to its arguments. So
such an operator also writes to a *turn*: a tensor that one empty operator with the effect makes, and another reads.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op, with_effects

from symfuse._rank import Rank, find

LIBRARY = torch.library.Library("symfuse", "DEF")
TURN = "Tensor(z!)? turn"

_PLAIN = (Tensor, torch.nn.Parameter, type(None))


class Operator:
    def __init__(self, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
        def trace(*arguments: object, **options: object) -> object:
            _have_inductor_keep_the_order()
            return fake(*arguments, **options)

        name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        # PyTorch's own handling of lazy signs cannot write to several arguments.
        for key in ("Conjugate", "Negative"):
            LIBRARY.impl(name, torch.library.fallthrough_kernel, key)
        torch.library.register_fake(f"symfuse::{name}", trace, lib=LIBRARY)
        self.run, self.registered = run, getattr(torch.ops.symfuse, name).default
        if TURN not in schema:
            _register_effectful_op(self.registered, _EffectType.ORDERED)

    def call(self, tensors: Sequence[Tensor | None], *arguments: object, **options: object) -> Any:
        """For one that writes to no argument. `tensors` are theirs."""
        is_direct = is_unobserved(tensors) and not (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors))
        return (self.run if is_direct else self.registered)(*arguments, **options)

    def call_in_turn(self, rank: Rank, tensors: Iterable[object], *arguments: object, **options: object) -> None:
        """For one that writes to its arguments, which end with the rank's name and the turn. `tensors` are theirs."""
        if is_unobserved(tensors):
            self.run(*arguments, rank.name, None, **options)
        else:
            turn = _begin_turn(rank.name) if torch.compiler.is_compiling() else None
            self.registered(*arguments, rank.name, turn, **options)
            if turn is not None:
                _end_turn(turn)


def is_unobserved(tensors: Iterable[object]) -> bool:
    """Whether the dispatcher would only pass a call on, which takes it longer than all the rest of that call."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    ):
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN:
            return False
    return True


@cache
def _have_inductor_keep_the_order() -> None:
    """Inductor 2.11 files what an effect waits for under its buffer's name, and looks under its operation's.

    Importing Inductor takes seconds, so this waits until something is traced.
    """
    from torch._inductor.lowering import lowerings
    from torch._inductor.virtualized import V

    def lower(*arguments: object, **options: object) -> object:
        first = len(V.graph.operations)
        lowered = original(*arguments, **options)
        waits = getattr(V.graph, "additional_star_deps", {})
        for operation in V.graph.operations[first:]:
            if isinstance(operation, torch._inductor.ir.Buffer) and operation.get_name() in waits:
                waits[operation.get_operation_name()] |= waits[operation.get_name()]
        return lowered

    original, lowerings[with_effects] = lowerings[with_effects], lower


def _new_turn(comm: str) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=find(comm).device)


def _drop_turn(turn: Tensor) -> None:
    pass


_begin_turn = Operator("begin_turn(str comm) -> Tensor", _new_turn, _new_turn).registered
_end_turn = Operator("end_turn(Tensor turn) -> ()", _drop_turn, _drop_turn).registered
