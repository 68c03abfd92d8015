"""What every layer is built on: `Layer`, `Context`, containers and the pytree machinery."""
