"""Writing tokens: the loop, its caches, the rules on logits, and beams."""
