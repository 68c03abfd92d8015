"""From text, conversations, images and audio to a model's input."""
