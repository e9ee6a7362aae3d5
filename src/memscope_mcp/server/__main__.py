import sys

from memscope_mcp.cli import main

raise SystemExit(main(["server", *sys.argv[1:]]))
