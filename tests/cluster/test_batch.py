"""`Generate` between Ray Data's own conversions. `test_replicas.py` runs it on a Ray."""

import pyarrow
import pytest
import ray
from ray.data.block import BlockAccessor

from sharkrun import Engine, Sampling, SharkrunError
from sharkrun.cluster import Embed, Generate
from tests.pooling_models import Embedder, bundle
from tests.support import tiny_bundle

SAMPLING = Sampling(max_tokens=4)
CHAT = [{"role": "user", "content": "Hello"}]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]


@pytest.fixture(scope="module")
def generate():
    made = Generate(tiny_bundle(), SAMPLING, threads=1, pages=64)
    assert not ray.is_initialized()
    yield made
    made._engine.close()


@pytest.mark.parametrize(
    "rows",
    [
        [{"messages": CHAT}, {"messages": CHAT}],
        [{"messages": PARTS, "tags": [{"a": 1}]}, {"messages": PARTS * 3, "tags": None}],
        [{"prompt": "a", "messages": None}, {"prompt": None, "messages": CHAT}],
        [{"prompt": [1, 2]}, {"prompt": [1, 2, 3]}],
    ],
)
def test_columns_come_back_as_they_went(generate, rows):
    batch = BlockAccessor.for_block(pyarrow.Table.from_pylist(rows)).to_batch_format("numpy")
    table = BlockAccessor.batch_to_block(generate(batch))
    assert "pickled" not in str(table.schema)
    with Engine.load(tiny_bundle(), threads=1) as engine:
        want = engine.generate([row.get("prompt") or row["messages"] for row in rows], SAMPLING)
    assert table["text"].to_pylist() == [each.text for each in want]
    for name in rows[0].keys() - {"prompt"}:
        assert table[name].to_pylist() == [row[name] for row in rows]


def test_a_column_of_nulls_is_absent(generate):
    table = pyarrow.Table.from_pylist([{"prompt": "a", "messages": None, "settings": None}])
    got = generate(BlockAccessor.for_block(table).to_batch_format("numpy"))
    assert (got["error"], got["text"]) == ([""], generate({"prompt": ["a"]})["text"])


def test_a_dataset_without_prompts_is_refused(generate):
    with pytest.raises(SharkrunError, match="needs a column prompt or messages"):
        generate({"question": ["a"]})


def test_embed_adds_a_vector_or_an_error_to_each_row():
    vmfb = bundle(Embedder, "bert")
    rows = [{"body": text, "id": n} for n, text in enumerate(["a shark", "fin " * 99, None, "b"])]
    embed = Embed(vmfb, "body", dimensions=6, threads=1)
    batch = BlockAccessor.for_block(pyarrow.Table.from_pylist(rows)).to_batch_format("numpy")
    got = BlockAccessor.for_block(BlockAccessor.batch_to_block(embed(batch))).to_numpy()
    embed._engine.close()
    with Engine.load(vmfb, threads=1) as engine:
        first, last = engine.embed(["a shark", "b"], dimensions=6).tolist()
    assert got["embedding"].tolist() == [first, [0] * 6, [0] * 6, last]
    assert [bool(error) for error in got["error"]] == [False, True, True, False]
    assert got["id"].tolist() == [0, 1, 2, 3]
