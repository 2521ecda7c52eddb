"""One harness for every family. docs/performance.md has the method and the results."""
