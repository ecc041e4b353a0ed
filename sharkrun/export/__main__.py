import sys

from sharkrun.cli.main import main

raise SystemExit(main(["export", *sys.argv[1:]]))
