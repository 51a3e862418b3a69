from mqjax.cli import main

raise SystemExit(main())
