"""Working out the right outputs from the reference, and how far from them an honest kernel may be."""
