"""Runs the stages of a vision tower, and keeps the features that they make.

An image's activations stay on the device between stages, which may be steps apart. Its features
come back to the host, and go up again with each step that has some of its tokens.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from sharkrun.bundle.manifest import Vision
from sharkrun.bundle.signature import TOWER_STAGE
from sharkrun.images.patches import Floats, patches, places
from sharkrun.runtime.devices.copies import Copier
from sharkrun.runtime.devices.device import DeviceArray
from sharkrun.runtime.program.module import Module
from sharkrun.runtime.program.recording import Recorder, Submission
from sharkrun.runtime.program.steps import submit
from sharkrun.runtime.program.workspace import Workspace
from sharkrun.scheduling.tasks import EncoderStage


class Tower:
    def __init__(self, module: Module, vision: Vision, workspace: Workspace) -> None:
        """It shares the steps' workspace, since the device runs both in order."""
        self.features: dict[bytes, Floats] = {}  # By an image's key: [token, width].
        self._module = module
        self._vision = vision
        self._workspace = workspace
        self._device = module.devices[0]
        self._copier = Copier(self._device)
        self._max_patches = vision.max_tokens * vision.merge_size**2
        sizes = [self._max_patches // each.patches_per_row * each.width for each in vision.stages]
        size = max(*sizes, vision.max_tokens * vision.feature_width)
        self._activations = self._device.allocate([size], "f32")
        self._places = self._device.allocate([self._max_patches, vision.places_width], "f32")
        self._rows = self._device.allocate([1, 1], "i32")
        self._num_patches = 0  # Of the image in `_activations`.
        self._in_flight: list[Submission] = []  # They keep their buffers alive.

    def reserve(self) -> int:
        """Grows the workspace to fit the largest image. Returns the bytes of its own buffers."""
        stages = self._vision.stages
        for number in {stages.index(each) for each in stages}:
            self._record(number, self._max_patches)
        return self._activations.view.byte_length + self._places.view.byte_length

    def run(self, stages: Sequence[EncoderStage]) -> None:
        """Runs stages to their end. No step may be in flight."""
        for stage in stages:
            if stage.number == 0:
                self._upload(stage.pixels)
            submissions = self._record(stage.number, self._num_patches)
            self._in_flight += submissions
            submit(submissions, waits_on_host=False)
            if stage.number == len(self._vision.stages) - 1:
                self.features[stage.key] = self._download()
        self._wait()

    def drop(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            del self.features[key]

    def _wait(self) -> None:
        self._device.wait(self._device.num_submitted)
        self._in_flight.clear()

    def _download(self) -> Floats:
        self._wait()
        shape = self._num_patches // self._vision.merge_size**2, self._vision.feature_width
        return self._copier.download(self._activations.start(shape), np.float32)

    def _upload(self, pixels: NDArray[np.uint8]) -> None:
        x = patches(self._vision, pixels)
        self._num_patches = len(x)
        contents = [
            (self._activations, x),
            (self._places, places(self._vision, *pixels.shape[:2])),
            (self._rows, np.zeros(1, np.int32)),
        ]
        self._wait()
        self._copier.copy([((buffer, 0, data.nbytes), data) for buffer, data in contents])

    def _record(self, number: int, num_patches: int) -> list[Submission]:
        """Records a stage, and a copy of its result over its input."""
        stage = self._vision.stages[number]
        arguments: list[DeviceArray] = [
            self._activations.start((num_patches // stage.patches_per_row, stage.width)),
            self._places.start((num_patches, self._vision.places_width)),
            self._rows,
        ]
        hal = self._module.hal
        recorder = Recorder(hal, self._workspace)
        (result,) = self._module.record(recorder, f"{TOWER_STAGE}{number}", arguments, 1)
        hal.barrier(recorder.last_commands)
        source, target = (each.view.get_buffer() for each in (result, self._activations))
        recorder.last_commands.copy(source, target, 0, 0, result.view.byte_length)
        return recorder.finish()
