"""llama.cpp's single file, read as if it were the checkpoint that it was converted from."""
