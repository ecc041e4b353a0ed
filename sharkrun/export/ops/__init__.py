"""The fused ops that models are written in. Each one's `eager` method is its specification.

Calling an op runs `eager`, except during export, when it stands for a generated kernel.
Activations are f32 [tokens, width]. `sharkrun.bundle.signature` lays out the i32 arguments.
"""

from sharkrun.export.ops.attention import Attend, CacheOp, Paging, RotateAndStore, StoreAndAttend
from sharkrun.export.ops.base import Op, RowWise, Shapes, Stage, tracer
from sharkrun.export.ops.bidirectional import AttendBidirectional
from sharkrun.export.ops.history import StoreTokens
from sharkrun.export.ops.lookup import AddPositions, AtPositions, Embed, Take
from sharkrun.export.ops.norm import Norm
from sharkrun.export.ops.per_token import PerToken
from sharkrun.export.ops.pooling import AddPositionsAndTypes, Pool
from sharkrun.export.ops.projection import Concatenate, Hadamard, Project
from sharkrun.export.ops.recurrent import Convolve, Recur, StateLayout
from sharkrun.export.ops.sampling import Select

__all__ = [
    "AddPositions",
    "AddPositionsAndTypes",
    "AtPositions",
    "Attend",
    "AttendBidirectional",
    "CacheOp",
    "Concatenate",
    "Convolve",
    "Embed",
    "Hadamard",
    "Norm",
    "Op",
    "Paging",
    "PerToken",
    "Pool",
    "Project",
    "Recur",
    "RotateAndStore",
    "RowWise",
    "Select",
    "Shapes",
    "Stage",
    "StateLayout",
    "StoreAndAttend",
    "StoreTokens",
    "Take",
    "tracer",
]
