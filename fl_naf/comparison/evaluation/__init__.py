"""Score a run's models, and the decoders over them."""
