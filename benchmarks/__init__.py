"""Speed and memory through the MCP boundary, as ratios from one run, with every answer checked."""
