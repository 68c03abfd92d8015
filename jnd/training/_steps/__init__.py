"""What is compiled: the objective, its scores, and the update."""
