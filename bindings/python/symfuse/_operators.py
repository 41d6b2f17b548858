"""Registering operators, and keeping them in order under `torch.compile`.

Every rank must make every call, in the same order. A compiler drops a call whose result is unused and moves the others
as it likes, unless they have an ordered effect. PyTorch allows none on an operator that writes to its arguments. So
such an operator also writes to a *turn*: a tensor that one empty operator with the effect makes, and another reads.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op, with_effects

from symfuse._rank import Rank, find

Operator = Callable[..., Any]

LIBRARY = torch.library.Library("symfuse", "DEF")
TURN = "Tensor(z!)? turn"


def define(schema: str, run: Operator, fake: Operator) -> Operator:
    """`torch.library.custom_op` would cost more for each call than all the rest of it."""
    library: Any = LIBRARY
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, run, "CompositeExplicitAutograd")
    # PyTorch's own handling of lazy signs cannot write to several arguments.
    for key in ("Conjugate", "Negative"):
        library.impl(name, torch.library.fallthrough_kernel, key)

    def trace(*arguments: object, **options: object) -> object:
        _have_inductor_keep_the_order()
        return fake(*arguments, **options)

    torch.library.register_fake(f"symfuse::{name}", trace, lib=library)
    operator: Any = getattr(torch.ops.symfuse, name).default
    if TURN not in schema:
        _register_effectful_op(operator, _EffectType.ORDERED)
    return operator  # type: ignore[no-any-return]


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


_begin_turn = define("begin_turn(str comm) -> Tensor", _new_turn, _new_turn)
_end_turn = define("end_turn(Tensor turn) -> ()", _drop_turn, _drop_turn)


def call_in_turn(operator: Operator, rank: Rank, *arguments: object, **options: object) -> None:
    """Calls an operator that writes to its arguments, of which the last two are the rank's name and the turn."""
    turn = _begin_turn(rank.name) if torch.compiler.is_compiling() else None
    operator(*arguments, rank.name, turn, **options)
    if turn is not None:
        _end_turn(turn)
