"""Finding examples when the user gave none: from their own command, or from the source alone."""
