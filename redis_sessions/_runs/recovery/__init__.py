"""How a run goes on after its replica stops. docs/internals/architecture.md has the reasons."""
