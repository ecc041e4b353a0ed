"""Records what one call of an entry point asks of the devices, so that it can be submitted again.

The VMFB allocates memory, fills command buffers and submits them, in an order that fences set. A
`Recorder` answers those calls in place of IREE. It lends memory from the workspace, and keeps the
command buffers. They are good for any later step whose arguments have the same shapes.

On one device a recording is one command buffer. A split model has several on each device.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import iree.runtime as iree

from sharkrun.runtime.devices.device import Device
from sharkrun.runtime.program.hal import Hal
from sharkrun.runtime.program.workspace import BufferId, Workspace

# A point in a recording: for each device, how many of its submissions have ended by then.
Timepoint = Mapping[Device, int]


class Submission(NamedTuple):
    """A command buffer, and the device to submit it to."""

    device: Device  # It comes first, so that it is freed after the commands.
    commands: iree.HalCommandBuffer
    after: Timepoint  # What it waits for on the other devices.


class _Allocation(NamedTuple):
    number: int
    buffer: iree.VmRef
    buffer_id: BufferId


class Recorder:
    """Makes one recording.

    No fence is really signalled. The recorder notes the `Timepoint` that each one stands for, and
    so learns what each submission waits for, and when each buffer is free to be lent again.
    """

    def __init__(
        self, hal: Hal, workspace: Workspace, shared: Collection[int] = (), as_graph: bool = False
    ) -> None:
        """`shared` numbers the allocations that have to be in host memory."""
        self._hal = hal
        self._as_graph = as_graph
        self._workspace = workspace
        self._shared = shared
        # The first device does the first and the last of the work, and so moves the step's data.
        self.first_commands = hal.new_commands(hal.devices[0], as_graph)
        self._has_used_first = False
        self._submissions: list[Submission] = []
        self._latest: dict[Device, Timepoint] = {}  # The end of each device's last submission.
        self._signals: list[tuple[iree.HalFence, Timepoint]] = []
        self._allocations: list[_Allocation] = []
        self._free_from: dict[BufferId, Timepoint | None] = {}  # None while it is in use.
        # For a tensor that goes from one device to another, IREE may allocate the copy on the
        # sender, where the receiver's kernels cannot read it. These are such allocations.
        self.misplaced: set[int] = set()

    @property
    def last_commands(self) -> iree.HalCommandBuffer:
        """The last command buffer. Like the others, it ends with a barrier so far."""
        assert self._submissions[-1].device is self._hal.devices[0]
        return self._submissions[-1].commands

    def finish(self) -> list[Submission]:
        """Ends the command buffers, and returns them in the order to submit them in."""
        for submission in self._submissions:
            submission.commands.end()
        return self._submissions

    # Each of these answers a `hal` import, and takes its arguments. See `module._IMPORTS`.

    def create_commands(self, device: iree.VmRef, *_: int) -> iree.VmRef:
        owner = self._hal.owner(device)
        if self._has_used_first:
            return self._hal.new_commands(owner, self._as_graph).ref
        assert owner is self._hal.devices[0]
        self._has_used_first = True
        return self.first_commands.ref

    def copy(self, *arguments: Any) -> None:
        _, _, _, source, _, target, *_ = arguments
        self._hal.call("command_buffer.copy_buffer", *arguments)
        original = self._find(source)
        copy = self._find(target)
        if original and copy and original.buffer_id.device is copy.buffer_id.device:
            self.misplaced.add(copy.number)

    def finalize(self, commands: iree.VmRef) -> None:
        """Leaves it open until `finish`, since the last one still needs the download."""

    def allocate(self, *arguments: Any) -> iree.VmRef:
        """Lends the first of the workspace's buffers that is free by then."""
        device, _, wait, signal, _, _, _, size, _ = arguments
        now = self._timepoint_of(wait)
        is_shared = len(self._allocations) in self._shared
        buffer_id = BufferId(self._hal.owner(device), is_shared, 0)
        while not _has_reached(now, self._free_from.get(buffer_id, {})):
            buffer_id = buffer_id._replace(number=buffer_id.number + 1)
        buffer = self._workspace.buffer(buffer_id, size).view.get_buffer().ref
        self._free_from[buffer_id] = None
        self._allocations.append(_Allocation(len(self._allocations), buffer, buffer_id))
        self._signal(signal, now)
        return buffer

    def release(self, *arguments: Any) -> None:
        _, _, wait, signal, buffer, _ = arguments
        now = self._timepoint_of(wait)
        if allocation := self._find(buffer):
            self._free_from[allocation.buffer_id] = now
        self._signal(signal, now)

    def barrier(self, *arguments: Any) -> None:
        _, _, wait, signal, _ = arguments
        self._signal(signal, self._timepoint_of(wait))

    def queue_copy(self, *arguments: Any) -> None:
        device, queues, wait, signal, *copy = arguments
        commands = self.create_commands(device)
        self.copy(commands, 0, 0, *copy)
        self._hal.barrier(commands.deref(iree.HalCommandBuffer))
        self.execute(device, queues, wait, signal, commands, 0)

    def queue_fill(self, *arguments: Any) -> None:
        device, queues, wait, signal, target, offset, length, *pattern = arguments
        commands = self.create_commands(device)
        self._hal.call("command_buffer.fill_buffer", commands, target, offset, length, 0, *pattern)
        self._hal.barrier(commands.deref(iree.HalCommandBuffer))
        self.execute(device, queues, wait, signal, commands, 0)

    def execute(self, *arguments: Any) -> None:
        """Keeps a command buffer, with the waits that its device has not already done."""
        device, _, wait, signal, commands, _ = arguments
        owner = self._hal.owner(device)
        needed = self._timepoint_of(wait)
        if self._submissions:  # The first one uploads the arguments.
            needed = _latest_of([needed, {self._hal.devices[0]: 1}])
        before = self._latest.get(owner, {})
        after = {
            other: count
            for other, count in needed.items()
            if other is not owner and count > before.get(other, 0)
        }
        self._submissions.append(Submission(owner, commands.deref(iree.HalCommandBuffer), after))
        self._latest[owner] = _latest_of([before, needed, {owner: before.get(owner, 0) + 1}])
        self._signal(signal, self._latest[owner])

    # Bookkeeping

    def _find(self, buffer: iree.VmRef) -> _Allocation | None:
        """Returns the latest allocation that was given this buffer. An argument has none."""
        return next((each for each in reversed(self._allocations) if each.buffer == buffer), None)

    def _signal(self, reference: iree.VmRef, timepoint: Timepoint) -> None:
        if fence := reference.deref(iree.HalFence, True):
            self._signals.append((fence, timepoint))

    def _timepoint_of(self, reference: iree.VmRef) -> Timepoint:
        """Returns the point that a fence stands for. It may join several that were signalled."""
        fence = reference.deref(iree.HalFence, True)
        count = fence.timepoint_count if fence else 0
        # Each signalled fence has one of IREE's timepoints, and a fence does not list its own.
        # So it includes a signalled fence if joining the two adds nothing.
        included = (
            timepoint
            for signalled, timepoint in reversed(self._signals)
            if iree.HalFence.join([fence, signalled]).timepoint_count == count
        )
        return _latest_of(itertools.islice(included, count))


def _latest_of(points: Iterable[Timepoint]) -> Timepoint:
    latest: dict[Device, int] = {}
    for point in points:
        for device, count in point.items():
            latest[device] = max(count, latest.get(device, 0))
    return latest


def _has_reached(now: Timepoint, goal: Timepoint | None) -> bool:
    return goal is not None and all(now.get(device, 0) >= count for device, count in goal.items())
