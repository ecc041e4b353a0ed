"""The command line: a client of the engine and of export, with no logic of its own."""
