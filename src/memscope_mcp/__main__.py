from memscope_mcp.cli import main

raise SystemExit(main())
