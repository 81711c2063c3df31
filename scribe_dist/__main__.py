from scribe_dist.cli import main

raise SystemExit(main())
