"""Runs llama.cpp's converter on several models that have no tokenizer, in one process.

The arguments are llama.cpp's source folder, and a JSON list of the converter's command lines.
"""

import json
import sys
from importlib import import_module

if __name__ == "__main__":
    source, commands = sys.argv[1:]
    sys.path[:1] = [f"{source}/gguf-py", source]  # It needs its own `gguf`, and not the installed.
    converter = import_module("convert_hf_to_gguf")
    base = import_module("conversion.base")

    def without_vocabulary(model, vocab_only):
        base.ModelBase.prepare_metadata(model, vocab_only)
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])

    base.TextModel.prepare_metadata = without_vocabulary
    for arguments in json.loads(commands):
        sys.argv[1:] = arguments
        converter.main()
