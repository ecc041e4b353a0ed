"""Export holds a piece of a matrix at a time. scripts/benchmarks/export_memory.py measures that."""

import psutil
import pytest
import torch

from sharkrun.export.nn.weighted import WeightSource
from sharkrun.export.weights import packing
from sharkrun.export.weights.archive import mapped, write_archive
from sharkrun.export.weights.mapping import release
from sharkrun.export.weights.packing import Matrix
from sharkrun.export.weights.registry import get_format
from tests.export.kernels.cases import random_codes


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ["bf16", "q8", "nvfp4_g96"])
def test_the_pieces_of_a_matrix_are_its_tiles(monkeypatch, name, gated):
    monkeypatch.setattr(packing, "_PIECE_WEIGHTS", 1)
    torch.manual_seed(0)
    format = get_format(name)
    parts = [
        random_codes(format, rows, 80) if format.bits == 4 else torch.randn(rows, 80)
        for rows in (45, 3, 102)
    ]
    matrix = Matrix(75 if gated else 150, 80, format, gated)
    pieces = list(matrix.pack_in_pieces(parts))
    assert len(pieces) == (3 if gated else 5)
    assert torch.equal(torch.cat(pieces), matrix.pack(matrix.stack(parts)))


def test_an_expert_is_given_out_before_the_next_is_read():
    matrix = Matrix(32, 32, "f32", count=512)
    source = WeightSource({str(n): (32, 32) for n in range(512)}, matrix.pack, matrix)
    names_read = []

    def read(name):
        names_read.append(name)
        return torch.zeros(32, 32)

    assert [len(names_read) for _ in source.make(read)] == list(range(1, 513))


def test_an_archive_takes_pieces_that_cross_its_entries(tmp_path):
    path = tmp_path / "a.irpa"
    write_archive(path, {"a": 3, "b": 4}, map(memoryview, [b"12", b"", b"345", b"67"]))
    assert {key: bytes(each) for key, each in mapped(path).items()} == {"a": b"123", "b": b"4567"}
    for content in (b"12", b"1234"):
        with pytest.raises(ValueError, match="declared"):
            write_archive(tmp_path / "b.irpa", {"a": 3}, [memoryview(content)])


@pytest.mark.skipif(not psutil.LINUX, reason="reads the resident size of a mapping")
def test_multiplying_by_mapped_weights_leaves_none_of_them_resident(tmp_path):
    path = tmp_path / "a.irpa"
    matrix = Matrix(4096, 1024, "f32")
    size = 4 * 4096 * 1024
    write_archive(path, {"w": size}, [torch.ones(size // 4).view(torch.uint8).numpy().data])
    read_before = psutil.Process().io_counters().read_chars
    packed = mapped(path)["w"].view(torch.int32).view(matrix.num_tiles, -1)
    assert psutil.Process().io_counters().read_chars - read_before < size / 2

    def resident():
        return sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path))

    packed.max()
    assert resident() >= size
    for _ in range(2):
        assert (matrix.multiply(torch.ones(1, 1024), packed) == 1024).all()
        assert resident() == 0


def test_releasing_changes_no_value(tmp_path):
    path = tmp_path / "a.irpa"
    write_archive(path, {"w": 1 << 16}, [memoryview(bytes(1 << 16))])
    for tensor in (mapped(path, writable=True)["w"], torch.empty(1 << 20)):
        release(tensor.fill_(7))
        assert (tensor == 7).all()
    assert (mapped(path)["w"] == 7).all()
