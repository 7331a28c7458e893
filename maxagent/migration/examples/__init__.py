"""Finding examples, and recording what the original does on them."""
