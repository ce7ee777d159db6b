from agentkit.demo.cli import main

raise SystemExit(main())
