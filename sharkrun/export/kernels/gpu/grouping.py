"""Sorts tokens' choices by expert on a GPU. `common/routing.py` describes the buffers.

A workgroup takes one expert, and each thread a run of the choices. A choice's place is the number
of choices of earlier experts, plus the number of this expert's choices before it.
"""

from collections.abc import Iterator

from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import I32, Value, ceil_div
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup
from sharkrun.export.ops.experts import Group


def group(
    workgroup: GpuWorkgroup, op: Group, choices: Buffer, places: Buffer, groups: Buffer
) -> None:
    kernel = workgroup.kernel
    (index,) = workgroup.grid(op.count)
    expert = index.to(I32)
    num_choices = choices.size(0) * choices.fixed(1)
    run_length = ceil_div(num_choices, workgroup.width)

    def own_choices() -> Iterator[tuple[Value, Value]]:
        """Runs a `for` body with the index and the expert of each choice in this thread's run."""
        with kernel.loop(0, run_length) as offset:
            choice = workgroup.thread * run_length + offset
            with kernel.when(choice < num_choices):
                yield choice, choices[choice].clamp(0, op.count - 1)

    def count(condition: Value) -> Value:
        return condition.where(kernel.constant(1, I32), 0)

    is_used = kernel.local(op.count, I32)
    for other in workgroup.parallel_for(op.count):
        is_used[other] = 0
    num_earlier = kernel.variable(0, I32)
    num_own = kernel.variable(0, I32)
    for _, chosen in own_choices():
        workgroup.atomic("or", is_used, chosen, 1)
        num_earlier.set(num_earlier + count(chosen < expert))
        num_own.set(num_own + count(chosen == expert))
    workgroup.barrier()
    num_used = kernel.variable(0, I32)
    num_used_before = kernel.variable(0, I32)
    for other in workgroup.distribute(op.count):
        num_used.set(num_used + is_used[other])
        num_used_before.set(num_used_before + (other < expert).where(is_used[other], 0))

    first_place, total, all_used, used_before = map(
        workgroup.sum, (num_earlier, num_own, num_used, num_used_before)
    )
    with kernel.when(workgroup.lane == 0):
        entry = groups.row((total > 0).where(used_before, all_used + expert - used_before))
        entry[0] = expert
        entry[1] = (total > 0).where(first_place, num_choices)
    place = kernel.variable(first_place + total - workgroup.sum_above(num_own) - num_own)
    for choice, chosen in own_choices():
        with kernel.when(chosen == expert):
            places[choice] = place
            place.set(place + 1)
