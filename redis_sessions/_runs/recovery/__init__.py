"""How a run goes on after its replica has stopped. docs/architecture.md has the reasons."""
