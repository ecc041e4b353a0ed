"""Kernels that copy heads between layouts. A workgroup takes one token.

by token   f32 [token][head][column]
by head    f32 [head][token][column]
"""

from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import Value
from sharkrun.export.kernels.dsl.workgroup import Workgroup
from sharkrun.export.ops.heads import ByHead, ByToken, MultiplyByHead


def by_head(workgroup: Workgroup, op: ByHead, x: Buffer, out: Buffer, groups: Buffer) -> None:
    num_tokens = x.shape[0]
    (token,) = workgroup.grid(num_tokens)
    source = x.shaped(op.start, token=None, head=op.num_heads, column=x.fixed(1) // op.num_heads)
    with workgroup.kernel.loop(0, op.num_heads) as head, workgroup.across(op.width) as strip:
        value = workgroup.read(source.at(token, head), strip)
        workgroup.write(out.row(head * num_tokens + token), strip, value)
    with workgroup.kernel.when(token == 0):
        for head in workgroup.parallel_for(op.num_heads):
            groups.row(head)[0] = head
            groups.row(head)[1] = head * num_tokens


def by_token(workgroup: Workgroup, op: ByToken, x: Buffer, like: Buffer, out: Buffer) -> None:
    num_tokens = like.shape[0]
    (token,) = workgroup.grid(num_tokens)
    output = out.shaped(token=None, head=op.num_heads, column=x.fixed(1))
    with workgroup.kernel.loop(0, op.num_heads) as head, workgroup.across(x.fixed(1)) as strip:
        value = workgroup.read(x.row(head * num_tokens + token), strip)
        workgroup.write(output.at(token, head), strip, value)


def multiply_by_head(
    workgroup: Workgroup, op: MultiplyByHead, x: Buffer, factors: Buffer, head: Value, out: Buffer
) -> None:
    (token,) = workgroup.grid(x.size(0))
    own_factors = factors.row(token).starting_at(head * x.fixed(1))
    with workgroup.across(x.fixed(1)) as strip:
        product = workgroup.read(x.row(token), strip) * workgroup.read(own_factors, strip)
        workgroup.write(out.row(token), strip, product)
