"""A seeded search for faults. docs/internals/fault-searches.md describes it."""
