from sharkrun.cli.main import main

raise SystemExit(main())
