"""A seeded differential fuzzer: `make fuzz`, and under compute-sanitizer, `make sanitize`."""
