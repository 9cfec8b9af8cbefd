"""The loop that both recurrent layers share, and its gradient.

    r = sigmoid(Wr x + Ur h + br)
    u = sigmoid(Wu x + Uu h + bu)
    c = tanh(Wc x + r * (Uc h) + bc)    with the reset gate after the product, as in the paper
    c = tanh(Wc x + Uc (r * h) + bc)    with it before, as in the authors' code
    h = (1 - m) * h + m * c             where the share m is base + slope * u

c is the paper's proposed state. In the AUGRU, base is 0 and slope is the attention, so m is the
paper's attentional update gate.

A step is so little work that autograd's bookkeeping would take half of training's time, so the
gradient is written out. Tensors are [state, columns] and not batch-first, which makes each gate one
block of memory. A *column* is one user's state for one candidate.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dien_batch.model._head import quick_tanh

# Each takes the gradient of the output and the output itself, and gives the gradient of the input.
_sigmoid_backward = torch.ops.aten.sigmoid_backward.default
_tanh_backward = torch.ops.aten.tanh_backward.default


class CellWeights(NamedTuple):
    """The recurrent weights of a layer, and where its reset gate is."""

    U: Tensor
    """[3 * state, state], in the order r, u, c."""
    bias: Tensor
    """[state], added to Uc h if the reset gate comes after the product."""
    reset_before: bool


def recur(
    cell: CellWeights,
    inputs: Tensor,
    base: Tensor,
    slope: Tensor,
    batch_sizes: Sequence[int],
    every_state: bool,
    start: Tensor | None = None,
) -> Tensor:
    """Run the loop over events that are ordered by step and then by user, as in a `PackedSequence`.

    Args:
        inputs: W x + b, [3 * state, events, 1 or candidates].
        base, slope: [events, candidates]
        batch_sizes: how many users have each step. Users are sorted by falling length.
        start: [state, columns], the first state. It is zero unless given.

    Returns:
        [state, events, candidates] if `every_state`, or else the last: [state, users, candidates].
    """
    loop = _Loop(list(batch_sizes), cell.reset_before, every_state, torch.is_grad_enabled())
    if start is None:
        start = cell.U.new_zeros(cell.U.shape[1], batch_sizes[0] * base.shape[1])
    # The loop works in place, which needs one type throughout, also under mixed precision.
    tensors = (x.to(cell.U.dtype) for x in (inputs, base, slope, start, cell.U, cell.bias[:, None]))
    with torch.autocast(inputs.device.type, enabled=False):
        return _Recurrence.apply(*tensors, loop)


class _Loop(NamedTuple):
    """The arguments that have no gradient."""

    batch_sizes: list[int]
    reset_before: bool
    every_state: bool
    keeps_steps: bool


class _StepValues(NamedTuple):
    """What the gradient needs of one step. Each is [state, columns], and `slope` is [columns]."""

    h: Tensor
    r: Tensor
    u: Tensor
    c: Tensor
    m: Tensor
    slope: Tensor
    recalled: Tensor
    """Uc h; or r * h, with the reset gate before the product."""


class _Recurrence(torch.autograd.Function):
    """`recur`, as one node of autograd's graph."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        base: Tensor,
        slope: Tensor,
        h: Tensor,
        U: Tensor,
        bias: Tensor,
        loop: _Loop,
    ) -> Tensor:
        size, candidates = U.shape[1], base.shape[1]
        columns = [users * candidates for users in loop.batch_sizes]
        U_ru, U_c = U.split(2 * size)
        h, steps, states = h.contiguous(), [], []
        last = torch.empty_like(h)
        for x, base_t, slope_t in zip(
            inputs.expand(-1, -1, candidates).split(loop.batch_sizes, dim=1),
            base.flatten().split(columns),
            slope.flatten().split(columns),
            strict=True,
        ):
            if (active := base_t.shape[0]) < h.shape[1]:  # some users' histories have ended
                last[:, active : h.shape[1]] = h[:, active:]
                h = h[:, :active]
            # A copy, which becomes the gates in place.
            x = x.clone(memory_format=torch.contiguous_format).flatten(1)
            r, u, c = x.chunk(3)
            x[: 2 * size].addmm_(U_ru, h).sigmoid_()
            if loop.reset_before:
                recalled = r * h
                c = quick_tanh(c.addmm_(U_c, recalled))
            else:
                recalled = bias.addmm(U_c, h)
                c = quick_tanh(c.addcmul_(r, recalled))
            m = base_t.addcmul(slope_t, u)
            if loop.keeps_steps:
                steps.append(_StepValues(h, r, u, c, m, slope_t, recalled))
            h = h.lerp(c, m)
            if loop.every_state:
                states.append(h)
        last[:, : h.shape[1]] = h

        ctx.save_for_backward(U, *chain.from_iterable(steps))
        ctx.loop, ctx.input_shape = loop, inputs.shape
        if loop.every_state:
            return torch.cat(states, dim=1).view(size, *base.shape)
        return last.view(size, loop.batch_sizes[0], candidates)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        """`d_name` is the gradient of `name`."""
        (U, *saved), loop, (size, _, candidates) = ctx.saved_tensors, ctx.loop, d_result.shape
        each = len(_StepValues._fields)
        columns = [users * candidates for users in loop.batch_sizes]
        _, needs_base, needs_slope, _, _, needs_bias, _ = ctx.needs_input_grad
        back_ru, back_c = U.T.split(2 * size, dim=1)
        d_U, d_bias = torch.zeros_like(U), U.new_zeros(size)
        d_U_ru, d_U_c = d_U.split(2 * size)
        d_inputs, d_base, d_slope = list[Tensor](), list[Tensor](), list[Tensor]()

        # For each column, the gradient of its state after step t. It is updated in place.
        d_states = d_result.flatten(1).clone(memory_format=torch.contiguous_format)
        if loop.every_state:
            d_outputs, d_states = d_states.split(columns, dim=1), U.new_zeros(size, columns[0])
        for t in reversed(range(len(columns))):
            h, r, u, c, m, slope, recalled = saved[t * each : (t + 1) * each]
            d_h = d_states[:, : columns[t]]
            if loop.every_state:
                d_h += d_outputs[t]
            d_m, moved = (c - h).mul_(d_h), d_h * m
            d_h -= moved
            if needs_base:
                d_base.append(d_m.sum(dim=0))
            if needs_slope:
                d_slope.append((d_m * u).sum(dim=0))

            # d_r, d_u and d_c are the gradients of the sums inside the sigmoids and the tanh.
            d_u, d_c = _sigmoid_backward(d_m.mul_(slope), u), _tanh_backward(moved, c)
            if loop.reset_before:
                d_recalled = back_c @ d_c
                d_r = _sigmoid_backward(d_recalled * h, r)
                d_h.addcmul_(d_recalled, r)
                d_U_c.addmm_(d_c, recalled.T)
            else:
                d_recalled = d_c * r
                d_r = _sigmoid_backward(d_c * recalled, r)
                d_h.addmm_(back_c, d_recalled)
                d_U_c.addmm_(d_recalled, h.T)
                if needs_bias:
                    d_bias += d_recalled.sum(dim=1)
            d_x = torch.cat([d_r, d_u, d_c])
            d_h.addmm_(back_ru, d_ru := d_x[: 2 * size])
            d_U_ru.addmm_(d_ru, h.T)
            d_x = d_x.view(3 * size, loop.batch_sizes[t], candidates)
            d_inputs.append(d_x.sum_to_size(3 * size, loop.batch_sizes[t], ctx.input_shape[2]))

        events = sum(loop.batch_sizes)
        return (
            torch.cat(d_inputs[::-1], dim=1),
            torch.cat(d_base[::-1]).view(events, candidates) if needs_base else None,
            torch.cat(d_slope[::-1]).view(events, candidates) if needs_slope else None,
            d_states,
            d_U,
            d_bias[:, None],
            None,
        )
